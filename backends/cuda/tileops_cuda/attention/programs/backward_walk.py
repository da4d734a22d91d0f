"""Which keys a block of attention's backward owns, and how it walks the queries that see them.

A step is 64 queries of one head. A block starts from the last queries, as its neighbours do, so
that they find each other's tiles in L2. With too few tiles of keys to balance the processors,
several blocks share one: each takes some of its heads, or every so many of its tiles of queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import tilelang.language as T

from tileops_cuda.attention.backward import BLOCK_M
from tileops_cuda.attention.programs import transfers
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs import gradients
from tileops_portable.attention.programs.mask import KeyTile, Reach, key_tile
from tileops_portable.attention.programs.sequences import KEYS, Rows, Sequences, Span
from tileops_portable.attention.variant import DELTA, LSE
from tileops_portable.language import Buffer, Expr, divide, opaque


@dataclass(frozen=True)
class Order:
    """Blocks start a section of heads at a time, from the first keys, which a causal mask makes the
    dearest. Small sections keep a head's blocks close in time, and so in L2. The last is larger, so
    that the launch ends on cheap tiles. Each part of a key head counts as a head."""

    head_parts: Expr
    query_parts: Expr
    section_heads: Expr
    last_heads: Expr

    @property
    def parts(self) -> Expr:
        return self.head_parts * self.query_parts


@dataclass(frozen=True)
class Work:
    """One block's keys, and its share of the queries that see them."""

    span: Span
    tile: KeyTile
    slot: Expr
    key: Expr
    kv_head: Expr
    first_head: Expr
    heads: Expr
    first_offset: Expr
    stride: Expr
    steps: Expr
    first_stat: Expr

    SIZE = 26

    def values(self) -> tuple[Expr, ...]:
        """To post in shared memory, with `steps` first."""
        span, tile, *others, steps, first_stat = vars(self).values()
        rows = (*vars(span.queries).values(), *vars(span.keys).values())
        return steps, span.sequence, span.batch, *rows, *vars(tile).values(), *others, first_stat

    @classmethod
    def of(cls, values: Sequence[Expr]) -> Self:
        span = Span(values[1], values[2], Rows(*values[3:7]), Rows(*values[7:11]))
        others = (*values[18:25], values[0], values[25])
        return cls(span, KeyTile(*values[11:18]), *others)


@T.macro
def start_walk(work: Work) -> Buffer:
    """A step's head, and its first query counted from the sequence's. With two nested loops
    instead, the compiler would hoist the mask out of one, and run out of registers."""
    place = T.alloc_local((2,), "int32")
    place[0] = work.first_head
    place[1] = work.first_offset
    return place


@T.macro
def advance(work: Work, place: Buffer) -> None:
    last = place[0] + 1 == work.first_head + work.heads
    place[1] -= T.if_then_else(last, work.stride, 0)
    place[0] = T.if_then_else(last, work.first_head, place[0] + 1)


@dataclass(frozen=True)
class Inputs:
    """In shared memory."""

    k: Buffer
    v: Buffer
    q: Buffer
    grad: Buffer
    stats: Buffer
    key_ring: Ring
    query_ring: Ring


@T.macro
def _locate(order: Order, all_heads: Expr, tiles: Expr, item: Expr) -> tuple[Expr, Expr]:
    """The item's head, and its tile of keys among that head's."""
    early_heads = opaque(all_heads - order.last_heads)
    section = opaque(divide(item, order.section_heads * tiles) * order.section_heads)
    early = item < early_heads * tiles
    first = opaque(T.if_then_else(early, section, early_heads))
    size = T.min(order.section_heads, early_heads - first)
    heads_here = opaque(T.if_then_else(early, size, order.last_heads))
    rank = divide(item - first * tiles, heads_here)
    return opaque(first + item - first * tiles - rank * heads_here), rank


@T.macro
def find_work(
    sequences: Sequences, order: Order, q: Buffer, k: Buffer, reach: Reach, keys: int, item: Expr
) -> Work:
    batches, length, kv_heads, _ = k.shape
    varlen = sequences.variant.varlen
    tiles = opaque(sequences.slots(KEYS, keys) if varlen else T.ceildiv(length, keys))
    per_batch = opaque(kv_heads * order.parts)
    flat, rank = _locate(order, opaque(batches * per_batch), tiles, item)
    batch = divide(flat, per_batch)
    head_part = divide(flat - batch * per_batch, order.query_parts)
    query_part = opaque(flat - batch * per_batch - head_part * order.query_parts)
    heads = divide(q.shape[2], kv_heads * order.head_parts)
    slot = opaque(batch * tiles + rank)
    span, key = sequences.find(KEYS, keys, slot)
    tile = key_tile(span, reach, key, keys, BLOCK_M)
    blocks = divide(tile.blocks + order.query_parts - 1 - query_part, order.query_parts)
    return Work(
        span,
        tile,
        slot,
        key,
        divide(head_part, order.head_parts),
        opaque(head_part * heads),
        heads,
        opaque((tile.first_block + tile.blocks - 1 - query_part) * BLOCK_M),
        opaque(order.query_parts * BLOCK_M),
        opaque(blocks * heads),
        gradients.first_stat(sequences, span),
    )


@T.macro
def produce(inputs: Inputs, work: Work, tensors: tuple[Buffer, ...]) -> None:
    grad, q, k, v, stats = tensors
    corner = (work.span.batch, work.key, work.kv_head)
    T.tma_copy(
        transfers.head_rows(k, *corner, inputs.k.shape),
        inputs.k,
        barrier=inputs.key_ring.barrier(0),
    )
    T.tma_copy(
        transfers.head_rows(v, *corner, inputs.v.shape),
        inputs.v,
        barrier=inputs.key_ring.barrier(0),
    )
    inputs.key_ring.commit(0)
    stream_queries(inputs, work, (grad, q, stats), 0)


@T.macro
def stream_queries(inputs: Inputs, work: Work, tensors: tuple[Buffer, ...], earlier: Expr) -> None:
    """The block has taken so many `earlier` steps."""
    grad, q, stats = tensors
    ring, span = inputs.query_ring, work.span
    place = start_walk(work)
    for done in T.serial(work.steps):
        step = earlier + done
        head, offset = opaque(place[0]), opaque(place[1])
        advance(work, place)
        ring.wait_empty(step)
        corner = (span.batch, span.queries.start + offset, head)
        transfers.start_loading(ring, step, q, corner, inputs.q)
        transfers.start_loading(ring, step, grad, corner, inputs.grad)
        first = opaque(work.first_stat + offset)
        T.tma_copy(
            stats[head, LSE : DELTA + 1, first : first + BLOCK_M],
            inputs.stats[ring.slot(step), :, :],
            barrier=ring.barrier(step),
        )
        ring.commit(step)
