"""Attention's backward on Hopper, after FlashAttention-3.

The tensor cores and shared memory are the bound: five products for each pair of tiles. A block owns
a tile of one head's keys, and walks the queries of all the heads that see them.

- The producer warp loads `k` and `v`, and streams `q`, the gradient and their statistics.
- Two consumer warpgroups keep `dk` and `dv` in registers.
- Each step adds to a float32 accumulator for `dq`, in an order that varies by run unless it is
  `ordered`. So do blocks that share a tile of keys, for `dk` and `dv`.

Heads of up to 64 mostly have another main launch, in `narrow_backward.py`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.attention.backward import BLOCK_M, Tiling
from tileops_cuda.attention.programs import backward_steps as steps
from tileops_cuda.attention.programs import (
    key_accumulator,
    narrow_backward,
    ordered_sums,
    query_accumulator,
    transfers,
)
from tileops_cuda.attention.programs.backward_steps import Consumer
from tileops_cuda.attention.programs.backward_walk import Inputs, Order, Work, find_work, produce
from tileops_cuda.hopper import CONSUMERS, WARP, WARPGROUP
from tileops_portable.assertions import within
from tileops_portable.attention.programs import gradients
from tileops_portable.attention.programs.sequences import KEYS, Sequences
from tileops_portable.attention.programs.softmax import Scales
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.language import Buffer, Expr, assume_aligned, optional, strided

# The named barrier at which the consumers meet.
_BOTH = 4


@T.macro
def consume(consumer: Consumer, tensors: tuple[Buffer, ...], scale: Expr, parts: Expr) -> None:
    key_sums, dk, dv = tensors
    tiling, inputs, work = consumer.tiling, consumer.inputs, consumer.work
    k_sums = T.alloc_fragment((tiling.keys, tiling.width), "float32")
    v_sums = T.alloc_fragment((tiling.keys, tiling.v_width), "float32")

    T.clear(k_sums)
    T.clear(v_sums)
    inputs.key_ring.wait_full(0)
    if consumer.variant.ragged_keys:
        live = (work.tile.live_start, work.tile.live_end)
        transfers.zero_unused_rows(inputs.k, (), *live, consumer.index)
        transfers.zero_unused_rows(inputs.v, (), *live, consumer.index)
    if tiling.by_keys:
        steps.walk_by_keys(consumer, k_sums, v_sums)
    else:
        steps.walk_by_columns(consumer, k_sums, v_sums)

    gradients.scale_tile(k_sums, scale)
    if parts > 1:
        key_accumulator.add_both(work, k_sums, v_sums, key_sums)
    else:
        # Once the other consumer has read `k` for the last time, the results can leave through it.
        pipeline.named_sync(_BOTH, CONSUMERS * WARPGROUP)
        # Halves of `k` that are not whole panels of 64 channels give it a narrower swizzle.
        steps.store_keys(consumer, k_sums, inputs.k, dk, 32 if tiling.width % 128 else 64)
        steps.store_keys(consumer, v_sums, inputs.v, dv, 64)
    query_accumulator.wait_until_read()


@T.macro
def _launch(
    variant: AttentionVariant,
    tiling: Tiling,
    locate: Callable[[Expr], Work],
    tensors: tuple[Buffer, ...],
    scales: Scales,
    numbers: tuple[Expr, ...],
) -> None:
    grad, q, k, v, stats, accumulator, key_sums, dk, dv = tensors
    scale, parts, count, reach = numbers
    keys, stages = T.meta_var(tiling.keys), T.meta_var(tiling.stages)
    width, v_width = T.meta_var(tiling.width), T.meta_var(tiling.v_width)
    prelude = steps.PRELUDE + (ordered_sums.PRELUDE if tiling.ordered else "")
    with T.Kernel(count, threads=pipeline.THREADS, prelude=prelude) as item:
        assume_aligned(dk, dv, accumulator, key_sums)
        k_shared = T.alloc_shared((keys, width), variant.dtype)
        v_shared = T.alloc_shared((keys, v_width), variant.dtype)
        q_shared = T.alloc_shared((stages, BLOCK_M, width), variant.dtype)
        grad_shared = T.alloc_shared((stages, BLOCK_M, v_width), variant.dtype)
        stats_shared = T.alloc_shared((stages, 2, BLOCK_M), "float32")
        rings = [pipeline.alloc_ring(slots) for slots in (1, stages)]
        swap_ring = steps.alloc_swap_ring(tiling)
        handover = ordered_sums.alloc_handover(width) if tiling.ordered else None
        inputs = Inputs(k_shared, v_shared, q_shared, grad_shared, stats_shared, *rings)
        work = locate(item)

        thread = T.get_thread_binding()
        if thread < WARPGROUP:
            pipeline.give_up_registers()
            if thread < WARP:
                produce(inputs, work, (grad, q, k, v, stats))
            if within(thread // WARP, 1, CONSUMERS) if tiling.ordered else False:
                ordered_sums.send_in_order(handover, accumulator, work, reach, keys)
        else:
            pipeline.take_registers()
            index = pipeline.consumer_index()
            consumer = Consumer(
                variant, tiling, inputs, work, scales, swap_ring, accumulator, index, handover
            )
            consume(consumer, (key_sums, dk, dv), scale, parts)


def hopper_attention_backward(variant: AttentionVariant, has_grad_lse: bool, tiling: Tiling) -> Any:
    Grad, Q, K, V, Out, Lse, GradLse, Sinks, QBounds, KBounds, KVLen, DQ, DK, DV, DSinks, Stats = (
        gradients.backward_signature(variant, has_grad_lse, None, None)
    )
    keys, width, v_width = tiling.keys, tiling.width, tiling.v_width
    KeySums = strided("key_sums", (None, None, keys, width + v_width), "float32")
    Accumulator = strided("accumulator", (None, None, tiling.sums), "float32")
    kept = BLOCK_M * width * tiling.ordered
    Counter = optional(1, "int32" if tiling.dq_apart else None)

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
        key_sums: KeySums,
        counter: Counter,
        scale_log2: T.float32,
        cap_scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        scale: T.float32,
        head_parts: T.int32,
        query_parts: T.int32,
        section_heads: T.int32,
        last_heads: T.int32,
        processors: T.int32,
    ) -> None:
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True})
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, None))
        sources = (grad, out, lse, grad_lse if has_grad_lse else None, sinks, stats)
        gradients.write_statistics(sequences, sources, v_width, accumulator, kept)

        order = Order(head_parts, query_parts, section_heads, last_heads)
        if order.parts > 1:
            key_accumulator.clear(key_sums)

        count = sequences.slots(KEYS, keys) * k.shape[2] * order.parts
        locate = partial(find_work, sequences, order, q, k, (behind, ahead), keys)
        tensors = (grad, q, k, v, stats, accumulator, key_sums, dk, dv)
        given = (variant, tiling, locate, tensors, (scale_log2, cap_scale))
        if tiling.dq_apart:
            narrow_backward.launch(*given, (scale, order.parts, count, processors), counter)
        else:
            _launch(*given, (scale, order.parts, count, (behind, ahead)))

        if order.parts > 1:
            key_accumulator.write(sequences, key_sums, dk, dv, width)
        query_accumulator.write_dq(sequences, accumulator, dq, tiling, scale)
        gradients.add_up_sinks(variant, stats, dsinks)

    return program
