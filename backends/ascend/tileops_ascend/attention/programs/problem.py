"""A call's parameters, and how it is cut into tiles of queries and blocks of keys.

The query heads that share a key head are laid out as rows, token by token: row `r` of a sequence is
head `r % group` of token `r // group`. So one tile reads each key once for the whole group, and
decoding is only a sequence with few rows. If that leaves cores idle, each tile's blocks are cut
into `splits`, whose results a second program merges.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tileops_ascend.authoring.language import (
    Expr,
    ceil_div,
    clamp,
    divide,
    floor_div,
    greatest,
    least,
    let,
    select,
    serial,
)
from tileops_ascend.authoring.program import Dealer, Program
from tileops_ascend.authoring.tensors import Indices

KEYS = 128
"""The most keys in a block."""


class Sequence(NamedTuple):
    index: Expr
    first_token: Expr
    rows: Expr
    live_rows: Expr
    """The rows after these are padding."""
    position: Expr
    """Of its first query, among its keys."""
    first_key: Expr
    """Where packed keys begin."""
    key_start: Expr
    key_end: Expr


class Tile(NamedTuple):
    sequence: Sequence
    head: Expr
    """Its key head."""
    row: Expr
    key_start: Expr
    key_end: Expr
    """Of the keys that any of its rows sees, from its split on."""
    blocks: Expr
    split: Expr


class Block(NamedTuple):
    start: Expr
    count: Expr


class Heads:
    """A tensor of `[batch, token, head, channel]`, which is copied a token's heads at a time."""

    def __init__(self, program: Program, name: str, dtype: str) -> None:
        self.matrix = program.matrix(name, dtype)
        self._batch_step, self._token_step = program.integers(f"{name}_batch {name}_token")

    def offset(self, sequence: Sequence, token: Expr, head: Expr) -> Expr:
        start = (
            sequence.index * self._batch_step + (sequence.first_token + token) * self._token_step
        )
        return start + head * self.matrix.pitch


class Problem:
    """Optional inputs and options are run-time values, so that few programs are compiled."""

    def __init__(self, program: Program, tile_rows: int) -> None:
        self._program, self.tile_rows = program, tile_rows
        self.batch, self.queries, self.capacity = program.integers("batch queries capacity")
        self.kv_heads, self.group = program.integers("kv_heads group")
        self.dim, self.v_dim = program.integers("dim v_dim")
        self.left, self.right = program.integers("left right")
        # Blocks end at its multiples, so a row's result does not depend on the rest of its tile.
        self.span, self.splits = program.integers("span splits")
        self._cu_q, self._cu_k, self._q_len, self._kv_start, self._kv_len = map(
            program.indices, ("cu_seqlens_q", "cu_seqlens_k", "q_len", "kv_start", "kv_len")
        )

    def tiles(self) -> Iterator[Tile]:
        """This block's tiles. They are dealt out in turn, sequence after sequence."""
        dealer = Dealer(self._program)
        for sequence in self.sequences():
            down = ceil_div(sequence.rows, self.tile_rows)
            for index, _ in dealer.share(down * self.kv_heads * self.splits):
                item, split = divide(index, self.splits)
                head = floor_div(item, down)
                # Turned by one for each head, or a core could get every long causal tile.
                row = divide(item + head, down)[1] * self.tile_rows
                yield self._tile(sequence, head, let(row), let(split))

    def block(self, tile: Tile, turn: Expr) -> Block:
        boundary = (floor_div(tile.key_start, self.span) + turn) * self.span
        start = greatest(boundary, tile.key_start)
        return Block(start, let(least(boundary + self.span, tile.key_end) - start))

    def sequences(self) -> Iterator[Sequence]:
        """Packed rows before the first sequence and after the last are two more, of padding."""
        margin = select(self._cu_q.given, 1, 0)
        for turn in serial(self.batch + 2 * margin):
            b = let(turn - margin)
            first_token, tokens = self._extent(self._cu_q, b, self.queries)
            first_key, room = self._extent(self._cu_k, b, self.capacity)
            index = clamp(b, 0, self.batch - 1)
            q_len = select(b == index, clamp(self._q_len.read(index, tokens), 0, tokens), 0)
            key_start = clamp(self._kv_start.read(index), 0, room)
            key_end = clamp(self._kv_len.read(index, room), 0, room)
            rows = let(tokens * self.group), let(q_len * self.group)
            position = let(key_end - q_len)
            yield Sequence(index, first_token, *rows, position, first_key, key_start, key_end)

    def _extent(self, boundaries: Indices, b: Expr, total: Expr) -> tuple[Expr, Expr]:
        """A sequence's first row and its length; with no boundaries, it has all the rows."""
        start = select(b < 0, 0, boundaries.read(greatest(b, 0)))
        end = select(b < self.batch, boundaries.read(least(b + 1, self.batch), total), total)
        start = clamp(start, 0, total)
        return start, let(clamp(end, start, total) - start)

    def _tile(self, sequence: Sequence, head: Expr, row: Expr, split: Expr) -> Tile:
        end_row = least(row + self.tile_rows, sequence.live_rows)
        earliest = sequence.position + floor_div(row, self.group) - self.left
        start = floor_div(greatest(earliest, 0), self.span) * self.span
        start = greatest(start, sequence.key_start)
        end = sequence.position + ceil_div(end_row, self.group) + self.right
        end = select(row < end_row, clamp(end, 0, sequence.key_end), 0)
        first = floor_div(start, self.span)
        blocks = select(start < end, ceil_div(end, self.span) - first, 0)
        each = ceil_div(blocks, self.splits)
        start = greatest(start, (first + split * each) * self.span)
        return Tile(sequence, head, row, start, end, clamp(blocks - split * each, 0, each), split)
