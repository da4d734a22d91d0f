"""What the consumers of attention's backward do in a step, by the size of the heads."""

from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from tileops_cuda.hopper import attention_transfers as transfers
from tileops_cuda.hopper import pipeline, query_accumulator
from tileops_cuda.hopper.attention_backward_walk import BLOCK_M, Inputs, Work, advance, start_walk
from tileops_cuda.hopper.pipeline import CONSUMERS, WARPGROUP, Ring
from tileops_portable.attention import gradients
from tileops_portable.attention.forward import BY_ROWS
from tileops_portable.attention.gradients import DELTA, LSE
from tileops_portable.attention.mask import KeyTile, mask_queries
from tileops_portable.attention.softmax import Scales
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.language import Buffer, Expr, opaque

BY_COLUMNS = T.GemmWarpPolicy.FullCol
_TURN = 5

# A consumer's `stmatrix` to a swizzled tile of 64 columns. After its own, TileLang fences before
# the next product, whether or not that reads the tile.
PRELUDE = """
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


class Tiling(NamedTuple):
    keys: int
    width: int
    v_width: int
    stages: int = 2
    order: str = "late"
    turns: int = 0
    apart: bool = False
    tight: bool = False


@dataclass(frozen=True)
class Consumer:
    variant: AttentionVariant
    tiling: Tiling
    inputs: Inputs
    work: Work
    scales: Scales
    swapped: Buffer
    """The scores' gradients, which each consumer needs whole."""
    swap_ring: Ring
    outgoing: Buffer
    accumulator: Buffer
    index: Expr
    first: int
    tile: KeyTile


@T.macro
def _wait_for_queries(consumer: Consumer, step: Expr, row: Expr) -> None:
    inputs, ring = consumer.inputs, consumer.inputs.query_ring
    ring.wait_full(step)
    if consumer.variant.ragged_queries:
        live = consumer.work.span.queries.end - row
        transfers.zero_unused_rows(inputs.q, (ring.slot(step),), 0, live, consumer.index)
        transfers.zero_unused_rows(inputs.grad, (ring.slot(step),), 0, live, consumer.index)


def _own(consumer: Consumer, tile: Buffer, rows: int) -> Buffer:
    return tile[consumer.first : consumer.first + rows, :]


def _swapped(consumer: Consumer, step: Expr) -> Buffer:
    keys = consumer.tiling.keys
    first = consumer.swap_ring.slot(step) * keys
    return consumer.swapped[first : first + keys, :]


@T.macro
def _share(consumer: Consumer, step: Expr, values: Buffer, address: Expr) -> None:
    slot_bytes = 2 * consumer.tiling.keys * BLOCK_M
    if consumer.tiling.order == "late":
        consumer.swap_ring.wait_full(step - 1)
    else:
        consumer.swap_ring.wait_empty(step)
    target = address + consumer.swap_ring.slot(step) * slot_bytes
    T.call_extern("handle", "store_row", target, values.access_ptr("r"))


@T.macro
def _start_dq(consumer: Consumer, step: Expr, q_sums: Buffer, wait: bool = True) -> None:
    columns = int(q_sums.shape[1])
    first = T.meta_var(consumer.first // 64 * columns)
    if wait:
        consumer.swap_ring.wait_full(step)
    k = T.meta_var(consumer.inputs.k[:, first : first + columns])
    T.wgmma_gemm(_swapped(consumer, step), k, q_sums, True, False, BY_COLUMNS, True)


@T.macro
def walk_by_keys(consumer: Consumer, k_sums: Buffer, v_sums: Buffer) -> None:
    variant, tiling, inputs, work = (
        consumer.variant,
        consumer.tiling,
        consumer.inputs,
        consumer.work,
    )
    ring, swap_ring = inputs.query_ring, consumer.swap_ring
    keys = int(k_sums.shape[0])
    abreast = T.meta_var(keys // 64)
    tight = T.meta_var(max(tiling.width > 128, tiling.tight))
    weights = T.alloc_fragment((keys, BLOCK_M), "float32")
    slopes = T.alloc_fragment((keys, BLOCK_M), "float32") if variant.softcap else None
    dots = T.alloc_fragment((keys, BLOCK_M), "float32")
    rounded_weights = T.alloc_fragment((keys, BLOCK_M), variant.dtype)
    rounded_dots = T.alloc_fragment((keys, BLOCK_M), variant.dtype)
    statistic = T.alloc_fragment((BLOCK_M,), "float32")
    q_sums = T.alloc_fragment((BLOCK_M, tiling.width * abreast // CONSUMERS), "float32")
    outgoing = consumer.outgoing
    accumulator = consumer.accumulator
    first_column = T.meta_var(consumer.first // 64 * tiling.width // CONSUMERS)
    last = T.alloc_local((2,), "int32")
    last[0] = -1
    last[1] = 0
    swap_address = T.call_extern("int32", "row_address", consumer.swapped.access_ptr("w"))
    address = query_accumulator.outgoing_address(outgoing)
    T.fence_proxy_async()
    if tiling.turns > 0:
        if consumer.index == 1:
            pipeline.named_arrive(_TURN, 2 * WARPGROUP)

    place = start_walk(work)
    for step in T.serial(work.steps):
        head, offset = opaque(place[0]), opaque(place[1])
        advance(work, place)
        slot, row = ring.slot(step), opaque(work.span.queries.start + offset)
        q = T.meta_var(inputs.q[slot, :, :])
        grad = T.meta_var(inputs.grad[slot, :, :])
        _wait_for_queries(consumer, step, row)
        if tiling.turns > 0:
            pipeline.named_sync(_TURN + consumer.index, 2 * WARPGROUP)
        T.wgmma_gemm(_own(consumer, inputs.k, keys), q, weights, False, True, BY_ROWS, True)
        if not tight:
            T.wgmma_gemm(_own(consumer, inputs.v, keys), grad, dots, False, True, BY_ROWS, True)
        T.copy(inputs.stats[slot, LSE, :], statistic)
        pipeline.finish_wgmma(0 if tight else 1, weights)
        gradients.recompute_weights(variant, weights, slopes, statistic, 1, consumer.scales)
        mask_queries(consumer.tile, weights, row)
        T.copy(weights, rounded_weights)
        T.wgmma_gemm(rounded_weights, grad, v_sums, policy=BY_ROWS)
        if tight:
            T.wgmma_gemm(_own(consumer, inputs.v, keys), grad, dots, False, True, BY_ROWS, True)
        if tiling.turns == 1:
            pipeline.named_arrive(_TURN + 1 - consumer.index, 2 * WARPGROUP)
        if not tight:
            T.copy(inputs.stats[slot, DELTA, :], statistic)
        pipeline.finish_wgmma(0 if tight else 1, dots)
        if tight:
            T.copy(inputs.stats[slot, DELTA, :], statistic)
            gradients.score_gradients(variant, rounded_weights, slopes, dots, statistic, 1)
        else:
            gradients.score_gradients(variant, weights, slopes, dots, statistic, 1)
        T.copy(dots, rounded_dots)
        stat = work.first_stat + offset
        if tiling.order == "late":
            _share(consumer, step, rounded_dots, swap_address)
            _start_dq(consumer, step - 1, q_sums, False)
            T.wgmma_gemm(rounded_dots, q, k_sums, policy=BY_ROWS)
            if tiling.turns == 2:
                pipeline.named_arrive(_TURN + 1 - consumer.index, 2 * WARPGROUP)
            T.wait_wgmma(1)
            pipeline.pin(q_sums, abreast)
            query_accumulator.stage(q_sums, outgoing, first_column)
            swap_ring.commit_warp(step)
            if step > 0:
                query_accumulator.send(address, accumulator, tiling.width, last[0], last[1])
            last[0] = head
            last[1] = stat
            pipeline.finish_wgmma(0, k_sums)
            pipeline.pin(v_sums)
            ring.release(step)
        elif tiling.order == "last":
            _share(consumer, step, rounded_dots, swap_address)
            T.wgmma_gemm(rounded_dots, q, k_sums, policy=BY_ROWS)
            if tiling.turns == 2:
                pipeline.named_arrive(_TURN + 1 - consumer.index, 2 * WARPGROUP)
            T.fence_proxy_async()
            T.sync_warp()
            swap_ring.commit_warp(step)
            if not tight:
                _start_dq(consumer, step, q_sums)
            pipeline.finish_wgmma(0 if tight else 1, k_sums)
            pipeline.pin(v_sums)
            ring.release(step)
            if tight:
                _start_dq(consumer, step, q_sums)
            T.wait_wgmma(0)
            pipeline.pin(q_sums, abreast)
            swap_ring.release(step)
            query_accumulator.stage(q_sums, outgoing, first_column)
            query_accumulator.send(address, accumulator, tiling.width, head, stat)
        else:
            _share(consumer, step, rounded_dots, swap_address)
            T.fence_proxy_async()
            T.sync_warp()
            swap_ring.commit_warp(step)
            _start_dq(consumer, step, q_sums)
            T.wgmma_gemm(rounded_dots, q, k_sums, policy=BY_ROWS)
            T.wait_wgmma(1)
            pipeline.pin(q_sums, abreast)
            swap_ring.release(step)
            query_accumulator.stage(q_sums, outgoing, first_column)
            query_accumulator.send(address, accumulator, tiling.width, head, stat)
            pipeline.finish_wgmma(0, k_sums)
            pipeline.pin(v_sums)
            ring.release(step)
    if tiling.turns > 0:
        if consumer.index == 0:
            pipeline.named_sync(_TURN, 2 * WARPGROUP)
    if tiling.order == "late":
        if work.steps > 0:
            _start_dq(consumer, opaque(work.steps - 1), q_sums)
            T.wait_wgmma(0)
            pipeline.pin(q_sums, abreast)
            query_accumulator.stage(q_sums, outgoing, first_column)
            query_accumulator.send(address, accumulator, tiling.width, last[0], last[1])


@T.macro
def walk_by_channels(consumer: Consumer, k_sums: Buffer, v_sums: Buffer) -> None:
    variant, tiling, inputs, work = (
        consumer.variant,
        consumer.tiling,
        consumer.inputs,
        consumer.work,
    )
    ring, swap_ring, shape = inputs.query_ring, consumer.swap_ring, (tiling.keys, BLOCK_M)
    shared_weights = T.alloc_shared(shape, variant.dtype)
    weights = T.alloc_fragment(shape, "float32")
    slopes = T.alloc_fragment(shape, "float32") if variant.softcap else None
    dots = T.alloc_fragment(shape, "float32")
    statistic = T.alloc_fragment((BLOCK_M,), "float32")
    q_sums = T.alloc_fragment((BLOCK_M, tiling.width), "float32")

    place = start_walk(work)
    for step in T.serial(work.steps):
        head, offset = opaque(place[0]), opaque(place[1])
        advance(work, place)
        slot, row = ring.slot(step), opaque(work.span.queries.start + offset)
        q = T.meta_var(inputs.q[slot, :, :])
        grad = T.meta_var(inputs.grad[slot, :, :])
        _wait_for_queries(consumer, step, row)
        T.wgmma_gemm(inputs.k, q, weights, False, True, BY_COLUMNS, True)
        T.wgmma_gemm(inputs.v, grad, dots, False, True, BY_COLUMNS, True)
        T.copy(inputs.stats[slot, LSE, :], statistic)
        T.wait_wgmma(1)
        pipeline.pin(weights, CONSUMERS)
        gradients.recompute_weights(variant, weights, slopes, statistic, 1, consumer.scales)
        mask_queries(work.tile, weights, row)
        swap_ring.wait_empty(step)
        T.copy(weights, shared_weights)
        T.copy(inputs.stats[slot, DELTA, :], statistic)
        T.wait_wgmma(0)
        pipeline.pin(dots, CONSUMERS)
        gradients.score_gradients(variant, weights, slopes, dots, statistic, 1)
        T.copy(dots, consumer.swapped)
        T.fence_proxy_async()
        T.sync_warp()
        swap_ring.commit_warp(step)
        _start_dq(consumer, step, q_sums)
        T.wgmma_gemm(shared_weights, grad, v_sums, policy=BY_COLUMNS)
        T.wgmma_gemm(consumer.swapped, q, k_sums, policy=BY_COLUMNS)
        T.wait_wgmma(2)
        pipeline.pin(q_sums, CONSUMERS)
        stat = work.first_stat + offset
        query_accumulator.add_directly(q_sums, consumer.accumulator, head, stat)
        T.wait_wgmma(0)
        pipeline.pin(k_sums, CONSUMERS)
        pipeline.pin(v_sums, CONSUMERS)
        swap_ring.release(step)
        ring.release(step)
