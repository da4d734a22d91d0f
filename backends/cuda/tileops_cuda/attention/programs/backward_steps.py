"""What the two consumers of attention's backward do in a step.

Scores are computed as `[key, query]`. For `dq` the consumers swap the scores' gradients through
shared memory, and each takes half of the channels. The rest depends on the room that `dk` and `dv`
leave in their registers:

- Heads up to 128: each owns 64 keys, and feeds weights and gradients to WGMMA from registers.
  `dq` comes a step late, so that neither waits for the other's gradients.
- Heads of 192 and 128: the same split, but only one product's result fits at a time, and only
  one step's gradients fit in shared memory.
- Wider heads: both work on the same 64 keys, and split the columns of every product.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.attention.backward import BLOCK_M, Tiling
from tileops_cuda.attention.programs import ordered_sums, query_accumulator, transfers
from tileops_cuda.attention.programs.backward_walk import Inputs, Work, advance, start_walk
from tileops_cuda.attention.programs.ordered_sums import Handover
from tileops_cuda.attention.programs.query_accumulator import Outgoing
from tileops_cuda.hopper import CONSUMERS, WARP, WARPGROUP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs import gradients
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.programs.softmax import LARGE, Scales
from tileops_portable.attention.variant import DELTA, LSE, AttentionVariant
from tileops_portable.language import Buffer, Expr, opaque

_BY_COLUMNS = T.GemmWarpPolicy.FullCol
_BOTH = CONSUMERS * WARPGROUP
# The named barrier at which the first consumer waits for its turn. The second's is the next.
_TURN = 5

# Store a consumer's rows of a swizzled tile of 64 columns. After its own `stmatrix`, TileLang
# fences before the next product, whether or not that reads the tile.
_STORE_ROW = """
__device__ __forceinline__ int row_address(const void* tile) {
  int lane = threadIdx.x % 32, row = (threadIdx.x / 32 - 4) * 16 + lane % 16;
  return int(__cvta_generic_to_shared(tile)) + row * 128 + (lane / 16 ^ lane % 8) * 16;
}
__device__ __forceinline__ void store_row(int address, const void* values) {
  const unsigned* pairs = (const unsigned*)values;
#pragma unroll
  for (int i = 0; i < 4; ++i, pairs += 4)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
      ::"r"(address ^ i * 32), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}
"""
PRELUDE = pipeline.PRELUDE + query_accumulator.PRELUDE + _STORE_ROW


@dataclass(frozen=True)
class Consumer:
    variant: AttentionVariant
    tiling: Tiling
    inputs: Inputs
    work: Work
    scales: Scales
    swap_ring: Ring
    accumulator: Buffer
    index: Expr
    handover: Handover | None


@T.macro
def alloc_swap_ring(tiling: Tiling) -> Ring:
    return pipeline.alloc_ring(2 if tiling.late_dq else 1, writers=_BOTH // WARP)


@T.macro
def wait_for_queries(consumer: Consumer, step: Expr, row: Expr) -> None:
    inputs, ring = consumer.inputs, consumer.inputs.query_ring
    ring.wait_full(step)
    if consumer.variant.ragged_queries:
        live = consumer.work.span.queries.end - row
        transfers.zero_unused_rows(inputs.q, (ring.slot(step),), 0, live, consumer.index)
        transfers.zero_unused_rows(inputs.grad, (ring.slot(step),), 0, live, consumer.index)


def _any_large_lse(stats: Buffer, slot: Expr) -> Expr:
    """Each lane looks at two, where `any_large` would look at sixteen."""
    lane = T.get_thread_binding() % WARP
    sizes = [T.abs(stats[slot, LSE, 2 * lane + i]) for i in range(BLOCK_M // WARP)]
    return opaque(T.any_sync(T.max(*sizes) >= LARGE)) != 0


@T.macro
def _start_dq(consumer: Consumer, swapped: Buffer, step: Expr, q_sums: Buffer) -> None:
    slot = consumer.swap_ring.slot(step)
    T.wgmma_gemm(
        swapped[slot, :, :],
        consumer.inputs.k,
        q_sums,
        transpose_A=True,
        policy=_BY_COLUMNS,
        clear_accum=True,
    )


@T.macro
def _commit_swap(consumer: Consumer, step: Expr) -> None:
    T.fence_proxy_async()
    T.sync_warp()
    consumer.swap_ring.commit_warp(step)


@T.macro
def differentiate_scores(
    consumer: Consumer,
    keys: tuple[Buffer, Buffer],
    slot: Expr,
    row: Expr,
    v_sums: Buffer,
    rounded_dots: Buffer,
) -> None:
    """Start adding to `dv`, and leave the scores' gradients in `rounded_dots`. `keys` are `k` and
    `v`, in shared memory or in registers."""
    variant, tiling, inputs = consumer.variant, consumer.tiling, consumer.inputs
    weights = T.alloc_fragment(rounded_dots.shape, "float32")
    slopes = T.alloc_fragment(rounded_dots.shape, "float32") if variant.softcap else None
    dots = T.alloc_fragment(rounded_dots.shape, "float32")
    rounded_weights = T.alloc_fragment(rounded_dots.shape, variant.dtype)
    statistic = T.alloc_fragment((BLOCK_M,), "float32")
    # Without room for both, the weights are rounded before `grad·v` starts.
    tight = T.meta_var(tiling.width + tiling.v_width > (192 if variant.softcap else 256))
    # With room to spare, statistics are read ahead of the products, which keep shared memory busy.
    early = T.meta_var(tiling.dq_apart)
    grad = T.meta_var(inputs.grad[slot, :, :])

    if tiling.in_turns:
        pipeline.named_sync(_TURN + consumer.index, _BOTH)
    if early:
        T.copy(inputs.stats[slot, LSE, :], statistic)
        large = _any_large_lse(inputs.stats, slot)
    T.wgmma_gemm(
        keys[0], inputs.q[slot, :, :], weights, transpose_B=True, policy=BY_ROWS, clear_accum=True
    )
    if not tight:
        T.wgmma_gemm(keys[1], grad, dots, transpose_B=True, policy=BY_ROWS, clear_accum=True)
    if not early:
        T.copy(inputs.stats[slot, LSE, :], statistic)
        large = _any_large_lse(inputs.stats, slot)
    pipeline.finish_wgmma(0 if tight else 1, weights)
    gradients.recompute_weights(variant, weights, slopes, statistic, 1, consumer.scales)
    if early:
        T.copy(inputs.stats[slot, DELTA, :], statistic)
    gradients.cap_and_mask(consumer.work.tile, weights, row, large)
    T.copy(weights, rounded_weights)
    T.wgmma_gemm(rounded_weights, grad, v_sums, policy=BY_ROWS)
    if tight:
        T.wgmma_gemm(keys[1], grad, dots, transpose_B=True, policy=BY_ROWS, clear_accum=True)
    if tiling.in_turns:
        pipeline.named_arrive(_TURN + 1 - consumer.index, _BOTH)
    if tight:
        pipeline.finish_wgmma(0, dots)
        T.copy(inputs.stats[slot, DELTA, :], statistic)
        gradients.score_gradients(variant, rounded_weights, slopes, dots, statistic, 1)
    else:
        if not early:
            T.copy(inputs.stats[slot, DELTA, :], statistic)
        pipeline.finish_wgmma(1, dots)
        gradients.score_gradients(variant, weights, slopes, dots, statistic, 1)
    T.copy(dots, rounded_dots)


def _stage_dq(consumer: Consumer, q_sums: Buffer, outgoing: Outgoing | None, step: Expr) -> None:
    if outgoing is None:
        ordered_sums.hand_over(q_sums, consumer.handover, step, consumer.index)
    else:
        query_accumulator.stage(q_sums, outgoing)


@T.macro
def walk_by_keys(consumer: Consumer, k_sums: Buffer, v_sums: Buffer) -> None:
    tiling, inputs, work = consumer.tiling, consumer.inputs, consumer.work
    ring, swap_ring, shape = inputs.query_ring, consumer.swap_ring, (tiling.keys, BLOCK_M)
    swapped = T.alloc_shared((swap_ring.slots, *shape), consumer.variant.dtype)
    rounded_dots = T.alloc_fragment(shape, consumer.variant.dtype)
    q_sums = T.alloc_fragment((BLOCK_M, tiling.width), "float32")
    outgoing = None if tiling.ordered else query_accumulator.alloc_outgoing(consumer.accumulator)
    own_rows = T.call_extern("int32", "row_address", swapped.access_ptr("w"))
    # TileLang takes that for a store, and would otherwise fence it in every step.
    T.fence_proxy_async()
    if tiling.in_turns:
        _open_turns(consumer.index)

    place = start_walk(work)
    previous = start_walk(work)
    for step in T.serial(work.steps):
        head, offset = opaque(place[0]), opaque(place[1])
        advance(work, place)
        slot, row = ring.slot(step), opaque(work.span.queries.start + offset)
        wait_for_queries(consumer, step, row)
        differentiate_scores(consumer, (inputs.k, inputs.v), slot, row, v_sums, rounded_dots)
        if tiling.late_dq:
            # Whoever has committed the previous step has also read the one before it.
            swap_ring.wait_full(opaque(step - 1))
        else:
            swap_ring.wait_empty(step)
        target = own_rows + swap_ring.slot(step) * (2 * tiling.keys * BLOCK_M)
        T.call_extern("handle", "store_row", target, rounded_dots.access_ptr("r"))
        if tiling.late_dq:
            # The first step multiplies whatever the slot holds, and sends nothing.
            _start_dq(consumer, swapped, opaque(step - 1), q_sums)
            T.wgmma_gemm(rounded_dots, inputs.q[slot, :, :], k_sums, policy=BY_ROWS)
            _finish_half(1, q_sums)
            _stage_dq(consumer, q_sums, outgoing, step - 1)
            swap_ring.commit_warp(step)
            if False if tiling.ordered else step > 0:
                query_accumulator.send(outgoing, previous[0], work.first_stat + previous[1])
            previous[0] = head
            previous[1] = offset
        else:
            T.wgmma_gemm(rounded_dots, inputs.q[slot, :, :], k_sums, policy=BY_ROWS)
            _commit_swap(consumer, step)
        pipeline.finish_wgmma(0, k_sums)
        pipeline.pin(v_sums)
        ring.release(step)
        if not tiling.late_dq:
            swap_ring.wait_full(step)
            _start_dq(consumer, swapped, step, q_sums)
            _finish_half(0, q_sums)
            swap_ring.release(step)
            _stage_dq(consumer, q_sums, outgoing, step)
            if not tiling.ordered:
                query_accumulator.send(outgoing, head, work.first_stat + offset)

    if tiling.in_turns:
        _close_turns(consumer.index)
    if work.steps > 0 if tiling.late_dq else False:
        swap_ring.wait_full(work.steps - 1)
        _start_dq(consumer, swapped, opaque(work.steps - 1), q_sums)
        _finish_half(0, q_sums)
        _stage_dq(consumer, q_sums, outgoing, work.steps - 1)
        if not tiling.ordered:
            query_accumulator.send(outgoing, previous[0], work.first_stat + previous[1])


@T.macro
def _open_turns(index: Expr) -> None:
    if index == 1:
        pipeline.named_arrive(_TURN, _BOTH)


@T.macro
def _close_turns(index: Expr) -> None:
    if index == 0:
        pipeline.named_sync(_TURN, _BOTH)


@T.macro
def walk_by_columns(consumer: Consumer, k_sums: Buffer, v_sums: Buffer) -> None:
    variant, inputs, work = consumer.variant, consumer.inputs, consumer.work
    ring, swap_ring, shape = inputs.query_ring, consumer.swap_ring, (consumer.tiling.keys, BLOCK_M)
    swapped = T.alloc_shared((1, *shape), variant.dtype)
    shared_weights = T.alloc_shared(shape, variant.dtype)
    weights = T.alloc_fragment(shape, "float32")
    slopes = T.alloc_fragment(shape, "float32") if variant.softcap else None
    dots = T.alloc_fragment(shape, "float32")
    statistic = T.alloc_fragment((BLOCK_M,), "float32")
    q_sums = T.alloc_fragment((BLOCK_M, consumer.tiling.width), "float32")

    place = start_walk(work)
    for step in T.serial(work.steps):
        head, offset = opaque(place[0]), opaque(place[1])
        advance(work, place)
        slot, row = ring.slot(step), opaque(work.span.queries.start + offset)
        wait_for_queries(consumer, step, row)
        T.wgmma_gemm(
            inputs.k,
            inputs.q[slot, :, :],
            weights,
            transpose_B=True,
            policy=_BY_COLUMNS,
            clear_accum=True,
        )
        T.wgmma_gemm(
            inputs.v,
            inputs.grad[slot, :, :],
            dots,
            transpose_B=True,
            policy=_BY_COLUMNS,
            clear_accum=True,
        )
        T.copy(inputs.stats[slot, LSE, :], statistic)
        large = _any_large_lse(inputs.stats, slot)
        _finish_half(1, weights)
        gradients.recompute_weights(variant, weights, slopes, statistic, 1, consumer.scales)
        gradients.cap_and_mask(work.tile, weights, row, large)
        swap_ring.wait_empty(step)
        T.copy(weights, shared_weights)
        T.copy(inputs.stats[slot, DELTA, :], statistic)
        _finish_half(0, dots)
        gradients.score_gradients(variant, weights, slopes, dots, statistic, 1)
        T.copy(dots, swapped[0, :, :])
        _commit_swap(consumer, step)
        swap_ring.wait_full(step)
        _start_dq(consumer, swapped, step, q_sums)
        T.wgmma_gemm(shared_weights, inputs.grad[slot, :, :], v_sums, policy=_BY_COLUMNS)
        T.wgmma_gemm(swapped[0, :, :], inputs.q[slot, :, :], k_sums, policy=_BY_COLUMNS)
        _finish_half(2, q_sums)
        query_accumulator.add_directly(q_sums, consumer.accumulator, head, work.first_stat + offset)
        _finish_half(0, k_sums)
        pipeline.pin(v_sums, CONSUMERS)
        swap_ring.release(step)
        ring.release(step)


@T.macro
def store_keys(
    consumer: Consumer, values: Buffer, shared: Buffer, tensor: Buffer, panel: int
) -> None:
    """TMA stops at the tensor's end, and a packed sequence must stop sooner."""
    work, by_keys = consumer.work, consumer.tiling.by_keys
    batch, head, rows = work.span.batch, work.kv_head, work.tile.owned_rows
    height, width = values.shape
    if rows < height if consumer.variant.varlen else False:
        for i, d in T.Parallel(height, width):
            if i < rows:
                tensor[batch, work.key + i, head, d] = values[i, d]
    else:
        T.copy(values, shared)
        T.fence_proxy_async()
        pipeline.sync_consumer(consumer.index)
        columns = T.meta_var(int(width) if by_keys else int(width) // CONSUMERS)
        row = consumer.index * 64 if by_keys else 0
        for part in tuple(range(0, columns, panel)):
            column = part if by_keys else consumer.index * columns + part
            T.tma_copy(
                shared[row : row + 64, column : column + panel],
                tensor[batch, work.key + row : work.key + row + 64, head, column : column + panel],
                leader_scope_threads=WARPGROUP,
            )


@T.macro
def _finish_half(in_flight: int, result: Buffer) -> None:
    """As `finish_wgmma`, for a result whose columns the consumers split."""
    T.wait_wgmma(in_flight)
    pipeline.pin(result, CONSUMERS)
