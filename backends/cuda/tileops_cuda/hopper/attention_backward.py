"""Attention's backward on Hopper, on FlashAttention-3's schedule.

The tensor cores are the bound: five products for each pair of tiles. A block owns 128 keys of
one head, and walks the queries of all the heads that see them, 64 at a time. It starts from the
last, as its neighbours do, so that they find each other's queries in L2.

- The producer warp loads `k` and `v`, and streams `q`, the gradient and their statistics.
- Each consumer warpgroup owns 64 keys, and keeps their `dk` and `dv` in registers. Scores are
  computed as `[key, query]`, so that weights and their gradients feed WGMMA from registers.
- For `dq` the consumers swap the scores' gradients through shared memory, and each takes half of
  the channels. TMA adds the result to a float32 accumulator, in an order that varies by run.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda.hopper import attention_transfers as transfers
from tileops_cuda.hopper import pipeline, query_accumulator
from tileops_cuda.hopper.attention_schedule import Schedule, locate
from tileops_cuda.hopper.pipeline import CONSUMERS, WARP, WARPGROUP, Ring
from tileops_portable.attention import gradients
from tileops_portable.attention.forward import BY_ROWS
from tileops_portable.attention.gradients import DELTA, LSE, STAT_ROWS
from tileops_portable.attention.mask import KeyTile, key_tile, mask_queries
from tileops_portable.attention.sequences import KEYS, Sequences, Span
from tileops_portable.attention.softmax import Scales
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque, strided

BLOCK_M = STAT_ROWS
BLOCK_N = 64 * CONSUMERS
_STAGES = 2
# The named barrier at which the consumers meet.
_BOTH = 4


@dataclass(frozen=True)
class _Shared:
    k: Buffer
    v: Buffer
    dk: Buffer
    q: Buffer
    grad: Buffer
    stats: Buffer
    key_ring: Ring
    query_ring: Ring


@dataclass(frozen=True)
class _Work:
    """One block's keys, and the walk over the queries that see them."""

    span: Span
    tile: KeyTile
    key: Expr
    kv_head: Expr
    group: Expr
    first_stat: Expr


@T.macro
def produce(shared: _Shared, work: _Work, tensors: tuple[Buffer, ...]) -> None:
    grad, q, k, v, stats = tensors
    ring, span, tile = shared.query_ring, work.span, work.tile
    corner = (span.batch, work.key, work.kv_head)
    T.tma_copy(
        transfers.head_rows(k, *corner, shared.k.shape),
        shared.k,
        barrier=shared.key_ring.barrier(0),
    )
    T.tma_copy(
        transfers.head_rows(v, *corner, shared.v.shape),
        shared.v,
        barrier=shared.key_ring.barrier(0),
    )
    shared.key_ring.commit(0)
    for block in T.serial(tile.blocks):
        for member in T.serial(work.group):
            step = opaque(block * work.group + member)
            head = opaque(work.kv_head * work.group + member)
            offset = opaque(tile.first_block + tile.blocks - 1 - block) * BLOCK_M
            ring.wait_empty(step)
            corner = (span.batch, span.queries.start + offset, head)
            transfers.start_loading(ring, step, q, corner, shared.q)
            transfers.start_loading(ring, step, grad, corner, shared.grad)
            first = opaque(work.first_stat + offset)
            T.tma_copy(
                stats[head, LSE : DELTA + 1, first : first + BLOCK_M],
                shared.stats[ring.slot(step), :, :],
                barrier=ring.barrier(step),
            )
            ring.commit(step)


@T.macro
def consume(
    variant: AttentionVariant,
    shared: _Shared,
    work: _Work,
    tensors: tuple[Buffer, ...],
    scale: Expr,
    scales: Scales,
) -> None:
    accumulator, dk, dv = tensors
    ring, span, tile = shared.query_ring, work.span, work.tile
    width, v_width = int(shared.k.shape[1]), int(shared.v.shape[1])
    swapped = T.alloc_shared((2, BLOCK_N, BLOCK_M), variant.dtype)
    weights = T.alloc_fragment((BLOCK_N, BLOCK_M), "float32")
    slopes = T.alloc_fragment((BLOCK_N, BLOCK_M), "float32") if variant.softcap else None
    dots = T.alloc_fragment((BLOCK_N, BLOCK_M), "float32")
    rounded_weights = T.alloc_fragment((BLOCK_N, BLOCK_M), variant.dtype)
    rounded_dots = T.alloc_fragment((BLOCK_N, BLOCK_M), variant.dtype)
    statistic = T.alloc_fragment((BLOCK_M,), "float32")
    q_sums = T.alloc_fragment((BLOCK_M, width), "float32")
    k_sums = T.alloc_fragment((BLOCK_N, width), "float32")
    v_sums = T.alloc_fragment((BLOCK_N, v_width), "float32")
    outgoing = query_accumulator.alloc_outgoing(width)
    consumer = pipeline.consumer_index()

    T.clear(k_sums)
    T.clear(v_sums)
    shared.key_ring.wait_full(0)
    if variant.ragged_keys:
        transfers.zero_unused_rows(shared.k, (), tile.live_start, tile.live_end, consumer)
        transfers.zero_unused_rows(shared.v, (), tile.live_start, tile.live_end, consumer)
    for block in T.serial(tile.blocks):
        for member in T.serial(work.group):
            step = opaque(block * work.group + member)
            slot = ring.slot(step)
            offset = opaque(tile.first_block + tile.blocks - 1 - block) * BLOCK_M
            row = opaque(span.queries.start + offset)
            ring.wait_full(step)
            if variant.ragged_queries:
                transfers.zero_unused_rows(shared.q, (slot,), 0, span.queries.end - row, consumer)
                transfers.zero_unused_rows(
                    shared.grad, (slot,), 0, span.queries.end - row, consumer
                )
            T.wgmma_gemm(shared.k, shared.q[slot, :, :], weights, False, True, BY_ROWS, True)
            T.wgmma_gemm(shared.v, shared.grad[slot, :, :], dots, False, True, BY_ROWS, True)
            T.copy(shared.stats[slot, LSE, :], statistic)
            pipeline.finish_wgmma(1, weights)
            gradients.recompute_weights(variant, weights, slopes, statistic, 1, scales)
            mask_queries(tile, weights, row)
            T.copy(weights, rounded_weights)
            T.wgmma_gemm(rounded_weights, shared.grad[slot, :, :], v_sums, policy=BY_ROWS)
            T.copy(shared.stats[slot, DELTA, :], statistic)
            pipeline.finish_wgmma(1, dots)
            gradients.score_gradients(variant, weights, slopes, dots, statistic, 1)
            T.copy(dots, rounded_dots)
            T.copy(rounded_dots, swapped[slot, :, :])
            T.fence_proxy_async()
            pipeline.named_sync(_BOTH, CONSUMERS * WARPGROUP)
            T.wgmma_gemm(
                swapped[slot, :, :], shared.k, q_sums, True, False, T.GemmWarpPolicy.FullCol, True
            )
            T.wgmma_gemm(rounded_dots, shared.q[slot, :, :], k_sums, policy=BY_ROWS)
            T.wait_wgmma(1)
            T.warpgroup_fence_operand(q_sums, num_regs=width // 4)
            head = work.kv_head * work.group + member
            query_accumulator.add(q_sums, outgoing, accumulator, head, work.first_stat + offset)
            pipeline.finish_wgmma(0, k_sums)
            pipeline.pin(v_sums)
            ring.release(step)

    # Once the other consumer has read `k` for the last time, the results can leave through it.
    pipeline.named_sync(_BOTH, CONSUMERS * WARPGROUP)
    gradients.scale_tile(k_sums, scale)
    corner = (span.batch, work.key, work.kv_head)
    rows = tile.owned_rows if variant.varlen else None
    transfers.store_tile(k_sums, shared.dk, dk, corner, rows, consumer)
    transfers.store_tile(v_sums, shared.v, dv, corner, rows, consumer)
    query_accumulator.wait_until_read()


def hopper_attention_backward(
    variant: AttentionVariant, has_grad_lse: bool, width: int, v_width: int
) -> Any:
    Grad, Q, K, V, Out, Lse, GradLse, Sinks, QBounds, KBounds, KVLen, DQ, DK, DV, DSinks, Stats = (
        gradients.backward_signature(variant, has_grad_lse, None, None)
    )
    Accumulator = strided("accumulator", (None, None, BLOCK_M * width), "float32")
    prelude = pipeline.PRELUDE + query_accumulator.PRELUDE

    @T.prim_func
    def program(
        grad: Grad,
        q: Q,
        k: K,
        v: V,
        out: Out,
        lse: Lse,
        grad_lse: GradLse,
        sinks: Sinks,
        q_bounds: QBounds,
        k_bounds: KBounds,
        kv_len: KVLen,
        dq: DQ,
        dk: DK,
        dv: DV,
        dsinks: DSinks,
        stats: Stats,
        accumulator: Accumulator,
        scale_log2: T.float32,
        cap_scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        scale: T.float32,
        section_heads: T.int32,
    ) -> None:
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True})
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, None))
        sources = (grad, out, lse, grad_lse if has_grad_lse else None, sinks, stats)
        gradients.write_statistics(sequences, sources, v_width, accumulator)

        schedule = Schedule(sequences, KEYS, k, BLOCK_N, section_heads)
        with T.Kernel(schedule.count, threads=pipeline.THREADS, prelude=prelude) as item:
            assume_aligned(dk, dv)
            k_shared = T.alloc_shared((BLOCK_N, width), variant.dtype)
            v_shared = T.alloc_shared((BLOCK_N, v_width), variant.dtype)
            # Halving 64 channels gives `k` a narrower swizzle than the store takes.
            dk_shared = k_shared if width > 64 else T.alloc_shared((BLOCK_N, width), variant.dtype)
            q_shared = T.alloc_shared((_STAGES, BLOCK_M, width), variant.dtype)
            grad_shared = T.alloc_shared((_STAGES, BLOCK_M, v_width), variant.dtype)
            stats_shared = T.alloc_shared((_STAGES, 2, BLOCK_M), "float32")
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (dk_shared, v_shared)})
            rings = [pipeline.alloc_ring(count) for count in (1, _STAGES)]
            shared = _Shared(
                k_shared, v_shared, dk_shared, q_shared, grad_shared, stats_shared, *rings
            )

            slot, kv_head = locate(schedule, item)
            span, key = sequences.find(KEYS, BLOCK_N, slot)
            tile = key_tile(span, (behind, ahead), key, BLOCK_N, BLOCK_M)
            group = divide(q.shape[2], k.shape[2])
            work = _Work(span, tile, key, kv_head, group, gradients.first_stat(sequences, span))

            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                pipeline.give_up_registers()
                if thread < WARP:
                    produce(shared, work, (grad, q, k, v, stats))
            else:
                pipeline.take_registers()
                consume(
                    variant, shared, work, (accumulator, dk, dv), scale, (scale_log2, cap_scale)
                )

        query_accumulator.write_dq(sequences, accumulator, dq, width, scale)
        gradients.add_up_sinks(variant, stats, dsinks)

    return program
