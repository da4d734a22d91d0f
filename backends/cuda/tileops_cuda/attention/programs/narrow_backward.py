"""The main launch of attention's backward on Hopper, for heads of up to 64.

Such heads make short steps, whose latencies are the bound, and leave registers and shared memory
to spare. So, unlike in `backward.py`:

- A fourth warpgroup finds `dq`, and the consumers keep `k` and `v` in registers.
- One block stays on each SM, and draws tiles of keys from a counter. The producer loads the next
  tile while the others finish this one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.attention.backward import BLOCK_M, Tiling
from tileops_cuda.attention.programs import backward_steps as steps
from tileops_cuda.attention.programs import key_accumulator, query_accumulator, transfers
from tileops_cuda.attention.programs.backward_steps import Consumer
from tileops_cuda.attention.programs.backward_walk import (
    Inputs,
    Work,
    advance,
    start_walk,
    stream_queries,
)
from tileops_cuda.attention.programs.query_accumulator import Outgoing
from tileops_cuda.attention.programs.schedule import draw
from tileops_cuda.hopper import CONSUMERS, WARP, WARPGROUP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs import gradients
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.programs.softmax import Scales
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque

_THREADS = pipeline.THREADS + WARPGROUP
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS, _DQ_REGISTERS = 32, 208, 64
_SLOTS = 2
_DONE = -1


@dataclass(frozen=True)
class _Shared:
    inputs: Inputs
    posted: Buffer
    """The `Work` of each slot of keys. It has `_DONE` steps after the last."""
    swapped: Buffer
    swap_ring: Ring

    def post(self, turn: Expr, values: tuple[Expr, ...]) -> None:
        for index, value in enumerate(values):
            T.buffer_store(self.posted, value, [self.inputs.key_ring.slot(turn), index])

    def work(self, turn: Expr, hold: Callable[[Expr], Expr]) -> Work:
        slot = self.inputs.key_ring.slot(turn)
        return Work.of([hold(self.posted[slot, index]) for index in range(Work.SIZE)])

    def has_work(self, turn: Expr) -> Expr:
        return pipeline.uniform(self.posted[self.inputs.key_ring.slot(turn), 0]) != _DONE


def _held(value: Expr) -> Expr:
    return opaque(pipeline.uniform(value))


@T.macro
def _produce(
    shared: _Shared,
    find_work: Callable[[Expr], Work],
    tensors: tuple[Buffer, ...],
    grid: tuple[Expr, ...],
) -> None:
    grad, q, k, v, stats, counter = tensors
    block, blocks, count = grid
    inputs, ring = shared.inputs, shared.inputs.key_ring
    item = T.alloc_var("int32", init=block)
    turn = T.alloc_var("int32", init=0)
    step = T.alloc_var("int32", init=0)
    while item < count:
        work = find_work(opaque(item))
        corner = (work.span.batch, work.key, work.kv_head)
        ring.wait_empty(turn)
        shared.post(turn, work.values())
        transfers.start_loading(ring, turn, k, corner, inputs.k)
        transfers.start_loading(ring, turn, v, corner, inputs.v)
        ring.commit(turn)
        stream_queries(inputs, work, (grad, q, stats), opaque(step))
        step += work.steps
        turn += 1
        item = draw(counter, blocks)
    ring.wait_empty(turn)
    shared.post(turn, (_DONE,))
    ring.commit(turn)


@T.macro
def _for_each_tile(shared: _Shared, serve: Callable[[Work, Expr, Expr], None]) -> None:
    """`serve` also gets the tiles and the steps so far."""
    ring = shared.inputs.key_ring
    turn = T.alloc_var("int32", init=0)
    step = T.alloc_var("int32", init=0)
    ring.wait_full(turn)
    while shared.has_work(turn):
        work = shared.work(turn, _held)
        serve(work, opaque(turn), opaque(step))
        T.sync_warp()
        ring.release(turn)
        step += work.steps
        turn += 1
        ring.wait_full(turn)


@T.macro
def _find_dq(shared: _Shared, outgoing: Outgoing, work: Work, turn: Expr, first: Expr) -> None:
    ring, inputs = shared.swap_ring, shared.inputs
    q_sums = T.alloc_fragment((BLOCK_M, inputs.k.shape[2]), "float32")
    place = start_walk(work)
    for done in T.serial(work.steps):
        step = opaque(first + done)
        ring.wait_full(step)
        T.fence_proxy_async()  # For the consumers' stores. They have no time for it.
        T.wgmma_gemm(
            shared.swapped[ring.slot(step), :, :],
            inputs.k[inputs.key_ring.slot(turn), :, :],
            q_sums,
            transpose_A=True,
            policy=BY_ROWS,
            clear_accum=True,
        )
        pipeline.finish_wgmma(0, q_sums)
        ring.release(step)
        query_accumulator.stage(q_sums, outgoing)
        query_accumulator.send(outgoing, place[0], work.first_stat + place[1])
        advance(work, place)


@T.macro
def _consume(
    shared: _Shared,
    consumer_of: Callable[..., Consumer],
    results: tuple[Buffer, ...],
    numbers: tuple[Expr, ...],
    work: Work,
    turn: Expr,
    first: Expr,
) -> None:
    key_sums, dk, dv, dk_shared, dv_shared = results
    scale, parts, own_rows = numbers
    consumer = consumer_of(work=work)
    tiling, inputs = consumer.tiling, shared.inputs
    ring, swap_ring, key_slot = inputs.query_ring, shared.swap_ring, inputs.key_ring.slot(turn)
    k_held = T.alloc_fragment((tiling.keys, tiling.width), dk.dtype)
    v_held = T.alloc_fragment((tiling.keys, tiling.v_width), dk.dtype)
    k_sums = T.alloc_fragment(k_held.shape, "float32")
    v_sums = T.alloc_fragment(v_held.shape, "float32")
    rounded_dots = T.alloc_fragment((tiling.keys, BLOCK_M), dk.dtype)

    if consumer.variant.ragged_keys:
        live = (work.tile.live_start, work.tile.live_end)
        transfers.zero_unused_rows(inputs.k, (key_slot,), *live, consumer.index)
        transfers.zero_unused_rows(inputs.v, (key_slot,), *live, consumer.index)
    T.copy(inputs.k[key_slot, :, :], k_held)
    T.copy(inputs.v[key_slot, :, :], v_held)
    T.clear(k_sums)
    T.clear(v_sums)
    T.fence_proxy_async()  # TileLang would otherwise fence the last tile's stores in every step.
    place = start_walk(work)
    for done in T.serial(work.steps):
        step = opaque(first + done)
        slot, row = ring.slot(step), opaque(work.span.queries.start + place[1])
        advance(work, place)
        steps.wait_for_queries(consumer, step, row)
        steps.differentiate_scores(consumer, (k_held, v_held), slot, row, v_sums, rounded_dots)
        T.wgmma_gemm(rounded_dots, inputs.q[slot, :, :], k_sums, policy=BY_ROWS)
        swap_ring.wait_empty(step)
        target = own_rows + swap_ring.slot(step) * (2 * tiling.keys * BLOCK_M)
        T.call_extern("handle", "store_row", target, rounded_dots.access_ptr("r"))
        T.sync_warp()
        swap_ring.commit_warp(step)
        pipeline.finish_wgmma(0, k_sums)
        pipeline.pin(v_sums)
        ring.release(step)

    # Reading the work again spares the loop the registers that would hold it.
    ended = consumer_of(work=shared.work(turn, opaque))
    gradients.scale_tile(k_sums, scale)
    if parts > 1:
        key_accumulator.add_both(ended.work, k_sums, v_sums, key_sums)
    else:
        pipeline.wait_for_store(consumer.index)
        steps.store_keys(ended, k_sums, dk_shared, dk, 64)
        steps.store_keys(ended, v_sums, dv_shared, dv, 64)


@T.macro
def launch(
    variant: AttentionVariant,
    tiling: Tiling,
    find_work: Callable[[Expr], Work],
    tensors: tuple[Buffer, ...],
    scales: Scales,
    numbers: tuple[Expr, ...],
    counter: Buffer,
) -> None:
    grad, q, k, v, stats, accumulator, key_sums, dk, dv = tensors
    scale, parts, count, processors = numbers
    keys, width = T.meta_var(tiling.keys), T.meta_var(tiling.width)
    blocks = T.meta_var(T.min(count, processors))
    with T.Kernel(1, threads=WARP):
        counter[0] = 0
    with T.Kernel(blocks, threads=_THREADS, prelude=steps.PRELUDE) as block:
        assume_aligned(dk, dv, accumulator, key_sums)
        k_shared = T.alloc_shared((_SLOTS, keys, width), variant.dtype)
        v_shared = T.alloc_shared((_SLOTS, keys, width), variant.dtype)
        q_shared = T.alloc_shared((tiling.stages, BLOCK_M, width), variant.dtype)
        grad_shared = T.alloc_shared((tiling.stages, BLOCK_M, width), variant.dtype)
        stats_shared = T.alloc_shared((tiling.stages, 2, BLOCK_M), "float32")
        swapped = T.alloc_shared((_SLOTS, keys, BLOCK_M), variant.dtype)
        dk_shared = T.alloc_shared((keys, width), variant.dtype)
        dv_shared = T.alloc_shared((keys, width), variant.dtype)
        T.annotate_layout({t: make_swizzled_layout(t) for t in (v_shared, dk_shared, dv_shared)})
        posted = T.alloc_shared((_SLOTS, Work.SIZE), "int32", scope="shared")
        key_ring = pipeline.alloc_ring(_SLOTS, readers=_THREADS - WARPGROUP)
        query_ring = pipeline.alloc_ring(tiling.stages)
        swap_ring = pipeline.alloc_ring(_SLOTS, CONSUMERS * WARPGROUP // WARP, WARPGROUP)
        tiles = (k_shared, v_shared, q_shared, grad_shared, stats_shared)
        shared = _Shared(Inputs(*tiles, key_ring, query_ring), posted, swapped, swap_ring)

        thread = T.get_thread_binding()
        if thread < WARPGROUP:
            T.dec_max_nreg(_PRODUCER_REGISTERS)
            if thread < WARP:
                _produce(shared, find_work, (grad, q, k, v, stats, counter), (block, blocks, count))
        elif thread >= pipeline.THREADS:
            T.dec_max_nreg(_DQ_REGISTERS)
            outgoing = query_accumulator.alloc_outgoing(accumulator, 1)
            _for_each_tile(shared, partial(_find_dq, shared, outgoing))
            query_accumulator.wait_until_read()
        else:
            T.inc_max_nreg(_CONSUMER_REGISTERS)
            index = pipeline.consumer_index()
            consumer_of = partial(
                Consumer, variant, tiling, shared.inputs, scales=scales, swap_ring=swap_ring,
                accumulator=accumulator, index=index, handover=None,
            )  # fmt: skip
            own_rows = T.call_extern("int32", "row_address", swapped.access_ptr("w"))
            results = (key_sums, dk, dv, dk_shared, dv_shared)
            serve = partial(_consume, shared, consumer_of, results, (scale, parts, own_rows))
            _for_each_tile(shared, serve)
            query_accumulator.wait_until_read()
