"""The order in which the backward pass meets each pair of a tile of queries and a block of keys.

Here a tile's rows are one head's tokens, so the cube loads them where they are. To `Problem`,
every head has its own keys.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tileops_ascend.attention.programs.problem import Block, Problem, Sequence, Tile
from tileops_ascend.authoring.language import Expr, ceil_div, clamp, divide, floor_div, least, let
from tileops_ascend.authoring.program import Dealer, Program

ROWS, KEYS = 128, 64


class Span(NamedTuple):
    """Consecutive tokens of one head."""

    sequence: Sequence
    head: Expr
    first: Expr
    count: Expr


class Pair(NamedTuple):
    tile: Tile
    block: Block
    queries: Span
    """The tile's rows that are not padding."""
    keys: Span


class Owner(NamedTuple):
    """The queries or the keys whose gradients a block adds up, over that many pairs."""

    span: Span
    pairs: Expr
    pair: Callable[[Expr], Pair]
    tile: Tile | None = None


class Layout:
    """Where a span starts in a tensor whose rows are `pitch` apart."""

    def __init__(self, program: Program, name: str, pitch: Expr) -> None:
        self._steps, self._pitch = program.integers(f"{name}_batch {name}_head"), pitch

    def offset(self, span: Span) -> Expr:
        batch_step, head_step = self._steps
        return span.sequence.index * batch_step + span.head * head_step + span.first * self._pitch


class Pairs:
    def __init__(self, program: Program, problem: Problem) -> None:
        self._program, self._problem = program, problem
        (self._sharing,) = program.integers("sharing")  # The heads for each key head.

    def by_queries(self) -> Iterator[Owner]:
        for tile in self._problem.tiles():

            def pair(turn: Expr, tile: Tile = tile) -> Pair:
                return self._pair(tile, self._problem.block(tile, turn))

            yield Owner(self._queries(tile), tile.blocks, pair, tile)

    def by_keys(self) -> Iterator[Owner]:
        dealer, heads = Dealer(self._program), floor_div(self._problem.kv_heads, self._sharing)
        for sequence in self._problem.sequences():
            # With no keys the count is at most 0, whichever way the division rounds.
            blocks = clamp(ceil_div(sequence.key_end - sequence.key_start, KEYS), 0, 1 << 31)
            for index, _ in dealer.share(blocks * heads):
                turn, head = divide(index, heads)
                start = let(sequence.key_start + turn * KEYS)
                block = Block(start, least(sequence.key_end - start, KEYS))
                yield self._key_owner(sequence, let(head), block)

    def _key_owner(self, sequence: Sequence, head: Expr, block: Block) -> Owner:
        problem, ahead = self._problem, block.start - sequence.position
        first = clamp(ahead - problem.right, 0, sequence.live_rows)
        end = clamp(ahead + block.count + problem.left, first, sequence.live_rows)
        down = ceil_div(end - first, ROWS)

        def pair(turn: Expr) -> Pair:
            member, index = divide(turn, down)
            place = let(head * self._sharing + member), let(first + index * ROWS)
            return self._pair(Tile(sequence, *place, 0, 0, 0, 0), block)

        return Owner(self._keys(sequence, head, block), let(down * self._sharing), pair)

    def _pair(self, tile: Tile, block: Block) -> Pair:
        keys = self._keys(tile.sequence, floor_div(tile.head, self._sharing), block)
        return Pair(tile, block, self._queries(tile), keys)

    def _queries(self, tile: Tile) -> Span:
        sequence = tile.sequence
        count = clamp(sequence.live_rows - tile.row, 0, ROWS)
        return Span(sequence, tile.head, let(sequence.first_token + tile.row), count)

    def _keys(self, sequence: Sequence, head: Expr, block: Block) -> Span:
        return Span(sequence, head, let(sequence.first_key + block.start), block.count)
