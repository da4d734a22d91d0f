"""How a block of `gradients.py` gets its spans, and ends the gates' gradients from its sums.

A slot of values holds 64 value channels of all that the scans gave. A slot of keys holds a span's
queries and keys, and has its decays and sums beside it.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.hopper import SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_cuda.matmul.programs.dense_loop import rolled
from tileops_cuda.pipeline import Ring, alloc_ring
from tileops_cuda.subquadratic.delta import SPAN
from tileops_cuda.subquadratic.programs import blocks
from tileops_cuda.subquadratic.programs.blocks import (
    Tile,
    lane,
)
from tileops_portable.language import Buffer, Expr, opaque, quotient
from tileops_portable.subquadratic.programs.chunks import Cut
from tileops_portable.subquadratic.programs.decays import in_base_2, lift
from tileops_portable.subquadratic.programs.delta_terms import Scanned
from tileops_portable.subquadratic.programs.tiles import split, total
from tileops_portable.subquadratic.recurrences import PANEL

_PANEL_BYTES = SPAN * SWIZZLE_BYTES
# The panels of a slot of values, and of one of queries and keys.
GRAD, DV, WRITTEN, REMAINDERS, STATE, PULL, _VALUE_PANELS = 0, 1, 2, 3, 4, 6, 8
Q, K, _KEY_PANELS = 0, 2, 4
_PANELS = 2 * (_VALUE_PANELS + _KEY_PANELS) + 2
# Rows of sums for the gates: one from each warp, one from each reading, and three more.
READ, READING, LEAVING, OWN, PASSING, _SUMS = 0, 8, 10, 11, 12, 13


@dataclass(frozen=True)
class _Span:
    record: Expr
    batch: Expr
    row: Expr
    head: Expr
    count: Expr
    """The tokens from its first to the sequence's last."""


@dataclass(frozen=True)
class Block:
    cut: Cut
    heads: Expr
    spans: Expr
    """In a row of the batch."""
    items: tuple[Expr, Expr]
    """Its first, and the step to its next."""
    turns: Expr
    v_panels: Expr
    start: Expr
    values: Ring
    keys: Ring
    summed: Ring
    logs: Buffer
    sums: Buffer

    def span(self, turn: Expr) -> _Span:
        record, head = split(self.items[0] + turn * self.items[1], self.heads)
        batch, index = split(record, self.spans)
        row = self.cut.row(index)
        first, end = (row.first, row.end) if self.cut.layout.edges else (row, self.cut.length)
        return _Span(record, batch, first, head, opaque(end - first))

    def tile(self, panel: Expr) -> Tile:
        return Tile(opaque(self.start + panel * _PANEL_BYTES), _PANEL_BYTES)

    def weights(self) -> Tile:
        """A panel from each reading."""
        return self.tile(_PANELS - 2)

    def value_tile(self, step: Expr) -> Tile:
        return self.tile(step % 2 * _VALUE_PANELS)

    def key_tile(self, turn: Expr) -> Tile:
        return self.tile(2 * _VALUE_PANELS + turn % 2 * _KEY_PANELS)


@T.macro
def alloc_block(cut: Cut, tensors: Scanned, first: Expr, step: Expr) -> Block:
    start = blocks.alloc_tiles(_PANELS * _PANEL_BYTES)
    logs = T.alloc_shared((2, SPAN), "float32")
    sums = T.alloc_shared((2, _SUMS, SPAN), "float32")
    rings = alloc_ring(2, 1), alloc_ring(2), alloc_ring(2, 2 * WARPGROUP, WARP)
    (batches, _, heads, v_dim), records = tensors.grad.shape, tensors.states.shape[0]
    turns = opaque(quotient(records * heads - first + step - 1, step))
    counts = heads, quotient(records, batches), (first, step), turns, T.ceildiv(v_dim, PANEL)
    return Block(cut, *counts, start, *rings, logs, sums)


def _start_values(tensors: Scanned, span: _Span, channel: Expr, tile: Tile, barrier: Expr) -> None:
    def load(tensor: Buffer, place: tuple[Expr, Expr, Expr, Expr], panel: int) -> None:
        T.evaluate(blocks.start_loading(tensor, place, tile.panel(panel), SPAN, barrier))

    for panel, tensor in enumerate((tensors.grad, tensors.dv, tensors.written, tensors.remainders)):
        load(tensor, (span.batch, span.row, span.head, channel), panel)
    for panel, tensor in ((STATE, tensors.states), (PULL, tensors.pulls)):
        for n in (0, 1):
            load(tensor, (span.record, channel, span.head, n * PANEL), panel + n)


@T.macro
def load_values(block: Block, tensors: Scanned) -> None:
    for turn in rolled(block.turns):
        span = block.span(turn)
        for panel in rolled(block.v_panels):
            step = opaque(turn * block.v_panels + panel)
            barrier = T.meta_var(block.values.barrier(step))
            block.values.wait_empty(step)
            T.mbarrier_arrive_expect_tx(barrier, _VALUE_PANELS * _PANEL_BYTES)
            _start_values(tensors, span, panel * PANEL, block.value_tile(step), barrier)


@T.macro
def _run_through(first: Expr, second: Expr) -> Buffer:
    """Running sums over two values in each lane."""
    found = T.alloc_local((2,), "float32")
    found[0] = blocks.run_up(first)
    found[1] = blocks.run_up(second) + T.shfl_sync(found[0], WARP - 1)
    return found


@T.macro
def load_keys(block: Block, q: Buffer, k: Buffer, log_decay: Buffer) -> None:
    given = T.alloc_local((2,), "float32")
    for turn in rolled(block.turns):
        span, tile = block.span(turn), block.key_tile(turn)
        key_head = block.cut.key_head(span.head, block.heads, k)
        for n in T.unroll(2):
            log = in_base_2(log_decay[span.batch, span.row + WARP * n + lane(), span.head])
            given[n] = T.Select(WARP * n + lane() < span.count, log, T.float32(0))
        logs = _run_through(given[0], given[1])
        barrier = T.meta_var(block.keys.barrier(turn))
        block.keys.wait_empty(turn)
        if lane() == 0:
            T.mbarrier_expect_tx(barrier, _KEY_PANELS * _PANEL_BYTES)
            for n in (0, 1):
                place = T.meta_var((span.batch, span.row, key_head, n * PANEL))
                blocks.start_loading(q, place, tile.panel(Q + n), SPAN, barrier)
                blocks.start_loading(k, place, tile.panel(K + n), SPAN, barrier)
        for n in T.unroll(2):
            block.logs[turn % 2, WARP * n + lane()] = logs[n]
        block.keys.commit(turn)


def _net(block: Block, slot: Expr, token: Expr) -> Expr:
    added = total(2, lambda n: block.sums[slot, READING + n, token])
    return added - total(8, lambda n: block.sums[slot, READ + n, token])


def _left_before(block: Block, slot: Expr, token: Expr) -> Expr:
    return T.if_then_else(token > 0, block.sums[slot, LEAVING, token - 1], T.float32(0))


def _passing(block: Block, slot: Expr) -> Expr:
    return total(4, lambda n: block.sums[slot, PASSING, n])


@T.macro
def store_gates(block: Block, beta: Buffer, dlog_decay: Buffer, dbeta: Buffer) -> None:
    for turn in rolled(block.turns):
        span, slot = block.span(turn), turn % 2
        block.summed.wait_full(turn)
        later = _run_through(*(_net(block, slot, n * WARP - 1 - lane()) for n in (2, 1)))
        earlier = _run_through(*(_left_before(block, slot, n * WARP + lane()) for n in (0, 1)))
        for n in T.unroll(2):
            token = WARP * n + lane()
            found = T.shfl_sync(later[1 - n], WARP - 1 - lane()) + earlier[n]
            if token < span.count:
                at = T.meta_var((span.batch, span.row + token, span.head))
                gate = lift(T.cast(beta[at], "float32"))
                dlog_decay[at] = found + _passing(block, slot)
                dbeta[at] = block.sums[slot, OWN, token] / gate / gate
        T.sync_warp()
        block.summed.release(turn)
