"""The delta rule's gradients of `q`, `k` and both gates, for all spans of two chunks at once.

The formulas are those of the portable `delta_gradients.py`: the corrections are read twice, by `q`
with the output's gradient and by `k` with the values'. Each reading has a warpgroup. The first also
multiplies the two recorded states, and the second gives `k` its gradient as a writer.

Memory is the bound, so a block stays, and loads its next span while it ends this one. A pair's term
in the decay's gradient is added at its reader, and taken away at the token that is read.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.matmul.programs.dense_loop import rolled
from tileops_cuda.subquadratic.delta import SPAN, WIDTH
from tileops_cuda.subquadratic.programs import blocks, instructions, spans
from tileops_cuda.subquadratic.programs.blocks import (
    Tile,
    begin,
    column_of,
    finish,
    row_of,
    start_product,
    warp,
)
from tileops_cuda.subquadratic.programs.spans import Block
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.subquadratic.programs.chunks import Cut, edges_type
from tileops_portable.subquadratic.programs.delta_scan import records_type
from tileops_portable.subquadratic.programs.delta_terms import Scanned
from tileops_portable.subquadratic.programs.tiles import gate_type, sequence_types, total
from tileops_portable.subquadratic.recurrences import Layout


@dataclass(frozen=True)
class _Readings:
    pairs: Buffer
    """Of the gradient with the corrections."""
    state: Buffer
    """Of the gradient with the first state."""
    pull: Buffer
    """With the last state's gradient: of the corrections, or for `q` of the first state."""


@T.macro
def _own_rows(tile: Tile, strips: int, right: bool = False) -> Buffer:
    pairs = T.alloc_local((4 * strips,), "int32")
    for strip in T.unroll(strips):
        tile.load(pairs, strip, (warp(), strip), right=right)
    return pairs


@T.macro
def _read_values(block: Block, turn: Expr, of_keys: bool) -> _Readings:
    found = _Readings(blocks.zeros(4), blocks.zeros(8), blocks.zeros(8 if of_keys else 1))
    for panel in rolled(block.v_panels):
        step = opaque(turn * block.v_panels + panel)
        tile = block.value_tile(step)
        block.values.wait_full(step)
        grads = _own_rows(tile.panel(spans.DV if of_keys else spans.GRAD), 4)
        written = _own_rows(tile.panel(spans.WRITTEN), 4) if of_keys else grads
        begin(found.pairs, found.state, found.pull, grads, written)
        start_product(found.pairs, grads, tile.panel(spans.REMAINDERS))
        start_product(found.pairs, grads, tile.panel(spans.WRITTEN))
        start_product(found.state, grads, tile.panel(spans.STATE), down=True)
        if of_keys:
            start_product(found.pull, written, tile.panel(spans.PULL), down=True)
        T.warpgroup_commit_batch()
        if not of_keys:
            states, pulls = (
                _own_rows(tile.panel(spans.STATE), 8),
                _own_rows(tile.panel(spans.PULL), 8, True),
            )
            for strip in T.unroll(8):
                blocks.add_product(found.pull, states, pulls, (0, strip, strip))
        finish(found.pairs, found.state, found.pull)
        if of_keys:  # There are no registers to add these beside the others.
            remainders = _own_rows(tile.panel(spans.REMAINDERS), 4)
            begin(found.pull, remainders)
            start_product(found.pull, remainders, tile.panel(spans.PULL), down=True)
            T.warpgroup_commit_batch()
            finish(found.pull)
        block.values.release(step)
    return found


@T.macro
def _over_lanes(value: Expr, steps: tuple[int, ...]) -> Expr:
    found = T.alloc_local((1,), "float32")
    found[0] = value
    for step in steps:
        found[0] += T.shfl_xor(found[0], step)
    added = found[0]
    return added


def _token(entry: Expr) -> Expr:
    return 16 * warp() + row_of(entry)


@T.macro
def _post_rows(block: Block, slot: Expr, which: int, sums: Buffer, count: Expr) -> None:
    for n in T.unroll(2):
        added = _over_lanes(sums[n], (1, 2))
        block.sums[slot, which, _token(2 * n)] = T.Select(_token(2 * n) < count, added, 0.0)


def _own_trace(values: Buffer) -> Expr:
    return total(8, lambda e: T.Select(row_of(e) == column_of(e), values[e], T.float32(0)))


@T.macro
def _pass_through_ends(
    block: Block, turn: Expr, count: Expr, found: _Readings, own: Tile, scale: Expr, of_keys: bool
) -> Buffer:
    """`found.state` becomes the gradient through both states. It gives this thread's part of each
    token's product with its gradient through the first."""
    since, until, entering, leaving = [T.alloc_local((2,), "float32") for _ in range(4)]
    tokens, slot = T.alloc_local((4,), "int32"), turn % 2
    last = block.logs[slot, SPAN - 1]
    for n in T.unroll(2):
        log = block.logs[slot, _token(2 * n)]
        since[n], until[n] = blocks.exp2(log) * scale, blocks.exp2(last - log)
        entering[n], leaving[n] = 0, 0
    for strip in T.unroll(WIDTH // 16):
        own.load(tokens, 0, (warp(), strip))
        for e in T.unroll(8):
            at = T.meta_var(8 * strip + e)
            row = T.meta_var(e // 2 % 2)
            token = blocks.entry_of(tokens, e)
            found.state[at] *= since[row]
            entering[row] += found.state[at] * token
            if of_keys:
                leaving[row] += found.pull[at] * token
                found.state[at] += found.pull[at] * until[row]
    blocks.pin(found.state, entering, leaving)
    block.summed.wait_empty(turn)  # Its branch keeps ptxas from holding both readings any longer.
    if of_keys:
        for n in T.unroll(2):
            leaving[n] *= until[n]
        _post_rows(block, slot, spans.LEAVING, leaving, count)
    else:
        trace = _own_trace(found.pull)
        block.sums[slot, spans.PASSING, warp()] = _over_lanes(
            trace, (1, 2, 4, 8, 16)
        ) * blocks.exp2(last)
    return entering


@T.macro
def _weigh_pairs(
    block: Block, slot: Expr, count: Expr, pairs: Buffer, scale: Expr, of_keys: bool
) -> None:
    own = blocks.zeros(1)
    for e in T.unroll(SPAN // 2):
        i, j = T.meta_var(_token(e)), T.meta_var(column_of(e))
        own[e // 2 % 2] = T.Select(i == j, pairs[e], own[e // 2 % 2])
        weight = pairs[e] * scale * blocks.exp2(block.logs[slot, i] - block.logs[slot, j])
        pairs[e] = T.Select(T.And(i >= j + int(of_keys), i < count), weight, T.float32(0))
    if of_keys:
        _post_rows(block, slot, spans.OWN, own, count)


@T.macro
def _post_terms(
    block: Block, slot: Expr, count: Expr, terms: tuple[Buffer, Buffer], rows: Buffer, side: int
) -> None:
    """A token's reading of itself straddles no decay, and its rounding could drown the rest."""
    columns = blocks.zeros(2)
    for e in T.unroll(SPAN // 2):
        term = T.Select(_token(e) > column_of(e), terms[0][e] * terms[1][e], T.float32(0))
        rows[e // 2 % 2] += term
        columns[e // 4 * 2 + e % 2] += term
    _post_rows(block, slot, spans.READING + side, rows, count)
    for n in T.unroll(SPAN // 4):
        added = _over_lanes(columns[n], (4, 8, 16))
        block.sums[slot, spans.READ + 4 * side + warp(), column_of(n // 2 * 4 + n % 2)] = added


def _sync_readers() -> Expr:
    return pipeline.named_sync(1, 2 * WARPGROUP)


@T.macro
def _read(block: Block, result: Buffer, scale: Expr, of_keys: bool) -> None:
    weights = block.weights()
    for turn in rolled(block.turns):
        span, slot, tile = block.span(turn), turn % 2, block.key_tile(turn)
        own, keys = tile.panel(spans.K if of_keys else spans.Q), tile.panel(spans.K)
        found = _read_values(block, turn, of_keys)
        block.keys.wait_full(turn)
        if False if block.cut.layout.edges is None else span.count < SPAN:
            blocks.clear_rows(own, T.max(span.count, 16 * warp()), 16 * warp() + 16)
            _sync_readers()
        entering = _pass_through_ends(block, turn, span.count, found, own, scale, of_keys)
        _weigh_pairs(block, slot, span.count, found.pairs, scale, of_keys)
        tokens, scores = _own_rows(own, 8), T.alloc_local((SPAN // 2,), "float32")
        begin(tokens, found.pairs)
        start_product(scores, tokens, keys, fresh=True)
        T.warpgroup_commit_batch()
        finish(scores)
        _post_terms(block, slot, span.count, (found.pairs, scores), entering, int(of_keys))
        block.summed.commit(turn)
        parts = blocks.in_parts(found.pairs)
        for strip in T.unroll(4):
            weights.panel(int(of_keys)).store(parts.high, strip, (warp(), strip))
        _sync_readers()
        turned = T.alloc_local((16,), "int32"), T.alloc_local((16,), "int32")
        if of_keys:
            for side in (0, 1):
                for strip in T.unroll(4):
                    weights.panel(side).load(turned[side], strip, (strip, warp()), True)
        begin(found.state, parts.high, *(turned if of_keys else (parts.low,)))
        start_product(found.state, parts.high, keys, down=True)
        start_product(found.state, turned[1] if of_keys else parts.low, keys, down=True)
        if of_keys:
            start_product(found.state, turned[0], tile.panel(spans.Q), down=True)
        T.warpgroup_commit_batch()
        finish(found.state)
        gradient = blocks.rounded(found.state)
        _sync_readers()
        corner = T.meta_var((span.batch, span.row + 16 * warp(), span.head, 0))
        blocks.write_through(gradient, own, result, corner, span.count - 16 * warp())
        T.sync_warp()
        block.keys.release(turn)


def delta_gradients(decay_dtype: str, beta_dtype: str, edges_dtype: str | None) -> Any:
    layout, dtype = Layout(True, edges_dtype), "bfloat16"
    Q, K, Grad, Written, Rest, DV = sequence_types(dtype, "q k", "grad written rest dv", True)
    DQ, DK = sequence_types(dtype, "dq dk", "")
    States, Pulls = records_type("states", dtype), records_type("pulls", dtype)
    LogDecay, DLogDecay = (gate_type(name, decay_dtype) for name in ("log_decay", "dlog_decay"))
    Beta, DBeta = (gate_type(name, beta_dtype) for name in ("beta", "dbeta"))
    Edges = edges_type(layout)

    @T.prim_func
    def program(
        q: Q, k: K, grad: Grad, written: Written, remainders: Rest, dv: DV, log_decay: LogDecay,
        beta: Beta, edges: Edges, states: States, pulls: Pulls, dq: DQ, dk: DK,
        dlog_decay: DLogDecay, dbeta: DBeta, scale: T.float32, processors: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        tensors = Scanned(grad, written, remainders, dv, states, pulls)
        count = T.min(states.shape[0] * grad.shape[2], processors)
        prelude = pipeline.PRELUDE + instructions.PRELUDE
        with T.Kernel(count, threads=pipeline.THREADS, prelude=prelude) as first:
            block = spans.alloc_block(Cut(layout, edges, q.shape[1], SPAN), tensors, first, count)
            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                T.dec_max_nreg(40)
                if thread == 0:
                    spans.load_values(block, tensors)
                elif thread // WARP == 1:
                    spans.load_keys(block, q, k, log_decay)
                elif thread // WARP == 2:
                    spans.store_gates(block, beta, dlog_decay, dbeta)
            else:
                T.inc_max_nreg(232)
                if pipeline.consumer_index() == 0:
                    _read(block, dq, scale, False)
                else:
                    _read(block, dk, -1.0, True)

    return program
