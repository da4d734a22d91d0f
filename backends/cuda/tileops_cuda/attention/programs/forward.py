"""Attention over whole tiles of one head on Hopper: training, and prompts with no cache.

One block stays on each SM and takes query tiles in turn. The producer warp works out each tile and
posts it with `q`. It streams `k`, `v` and any bias into rings with TMA, running ahead into the next
tile. `consumer.py` has the other side.

With FP8, `q·k` runs at twice the rate. `p·v` stays in 16 bits, since weights in FP8 would be off by
up to 6%.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.attention.programs import consumer, lazy_softmax, transfers
from tileops_cuda.attention.programs.consumer import Consumer, Shared
from tileops_cuda.attention.programs.schedule import Schedule, locate, next_item
from tileops_cuda.attention.tiling import Tiling
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.bounds import assert_in_range
from tileops_portable.attention.programs.mask import QueryTile, Reach, query_tile
from tileops_portable.attention.programs.scoring import (
    Scoring,
    bias_tensor,
    finish_scores,
    read_scoring,
    scale_tensors,
)
from tileops_portable.attention.programs.sequences import QUERIES, Sequences
from tileops_portable.attention.programs.signature import head_tensors, side_tensors
from tileops_portable.attention.programs.softmax import Scales
from tileops_portable.attention.programs.transfers import Corner
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.authoring import VECTOR_BYTES
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque, optional


@dataclass(frozen=True)
class _Bias:
    tensor: Buffer
    slots: Buffer
    ring: Ring
    pairwise: bool
    """If not, all queries share its first row."""

    def at(self, step: Expr, i: Expr, j: Expr) -> Expr:
        return self.slots[self.ring.slot(step), i if self.pairwise else 0, j]


@T.macro
def _load_bias(bias: _Bias, step: Expr, corner: Corner, key: Expr) -> None:
    (batch, row, head), (_, rows, columns) = corner, bias.slots.shape
    batch_there = opaque(T.min(batch, bias.tensor.shape[0] - 1))
    head_there = opaque(T.min(head, bias.tensor.shape[1] - 1))
    first = row if bias.pairwise else 0
    bias.ring.wait_empty(step)
    T.tma_copy(
        bias.tensor[batch_there, head_there, first : first + rows, key : key + columns],
        bias.slots[bias.ring.slot(step), :, :],
        barrier=bias.ring.barrier(step),
    )
    bias.ring.commit(step)


@T.macro
def produce(
    tiling: Tiling,
    shared: Shared,
    sequences: Sequences,
    schedule: Schedule,
    tensors: tuple[Buffer, ...],
    bias: _Bias | None,
    reach: Reach,
    grid: tuple[Expr, Expr],
) -> None:
    q, k, v, counter = tensors
    block, blocks = grid
    q_ring, k_ring, v_ring, block_n = shared.q_ring, shared.k_ring, shared.v_ring, tiling.block_n
    item = T.alloc_var("int32", init=block)
    turn = T.alloc_var("int32", init=0)
    step = T.alloc_var("int32", init=0)
    while item < schedule.count:
        slot, head = locate(schedule, item)
        span, row = sequences.find(QUERIES, tiling.block_m, slot)
        align = 1 if bias is None else VECTOR_BYTES
        tile = query_tile(span, reach, row, tiling.block_m, block_n, align)
        if tile.owned_rows > 0 if sequences.variant.varlen else True:
            kv_head = divide(head, divide(q.shape[2], k.shape[2]))
            corner, last = (span.batch, row, head), consumer.last_block(tile, block_n)
            transfers.load(k_ring, step, k, (span.batch, last, kv_head), shared.k)
            if bias is not None:
                _load_bias(bias, step, corner, last)
            q_ring.wait_empty(turn)
            scaled = T.meta_var((span.sequence, kv_head) if sequences.variant.has_scales else ())
            shared.post((*tile.values(), *corner, *scaled))
            T.tma_copy(
                transfers.head_rows(q, *corner, (tiling.block_m, tiling.width)),
                shared.q[:, 0 : tiling.width],
                barrier=q_ring.barrier(turn),
            )
            q_ring.commit(turn)
            for done in T.serial(tile.blocks):
                key = opaque(last - done * block_n)
                if done + 1 < tile.blocks:
                    following = T.meta_var((span.batch, key - block_n, kv_head))
                    transfers.load(k_ring, step + 1, k, following, shared.k)
                    if bias is not None:
                        _load_bias(bias, step + 1, corner, key - block_n)
                transfers.load(v_ring, step, v, (span.batch, key, kv_head), shared.v)
                step += 1
            turn += 1
        item = next_item(block, blocks, turn, counter)
    q_ring.wait_empty(turn)
    shared.post((0,))
    q_ring.commit(turn)


@T.macro
def _weigh(
    me: Consumer,
    scoring: Scoring,
    tile: QueryTile,
    bias: _Bias | None,
    key: Expr,
    step: Expr,
    first: bool,
) -> None:
    if bias is not None:
        bias.ring.wait_full(step)
    finish_scores(scoring.unsigned(), me.scores, None if bias is None else partial(bias.at, step))
    if bias is not None:
        T.sync_warp()
        bias.ring.release(step)
    lazy_softmax.add_block(
        me.softmax, tile, me.scores, key, scoring.exponent, None, scoring.late_sign, first
    )


@T.macro
def _clean(me: Consumer, tile: QueryTile, key: Expr) -> None:
    ring = me.shared.v_ring
    ring.wait_full(me.step[0])
    slot = T.meta_var((ring.slot(me.step[0]),))
    transfers.zero_unused_rows(me.shared.v, slot, 0, tile.key_end - key, me.index)


@T.macro
def _conclude(
    me: Consumer, scoring: Scoring, tile: QueryTile, tensors: tuple[Buffer, ...], corner: Corner
) -> None:
    online.finish_softmax(scoring.variant, me.softmax, tile, *tensors, corner, scoring.exponent)
    if "v" in scoring.variant.scaled:
        for i in T.Parallel(me.tiling.block_m):
            me.softmax.rescale[i] *= scoring.v_scale
    pipeline.wait_for_store(me.index)


@T.macro
def consume(
    variant: AttentionVariant,
    tensors: tuple[Buffer, ...],
    bias: _Bias | None,
    scales: Scales,
    me: Consumer,
) -> None:
    sinks, lse, out, out_shared = tensors[:4]
    posted = T.meta_var(me.shared.read_posted())
    tile, rest = QueryTile(*posted[: QueryTile.SIZE]), tuple(posted[QueryTile.SIZE :])
    corner = rest[:3]
    scoring = read_scoring(variant, scales, tensors[4:], *rest[-2:])
    consumer.walk_keys(
        me,
        tile,
        partial(_weigh, me, scoring, tile, bias),
        partial(_clean, me, tile) if variant.ragged_keys else None,
        partial(_conclude, me, scoring, tile, (sinks, lse), corner),
    )
    online.rescale_output(me.softmax, me.output)
    online.clear_padding(variant, tile, me.output)
    rows = tile.owned_rows if variant.varlen else None
    transfers.store_tile(me.output, out_shared, out, corner, rows, me.index)
    if me.tiling.out_through_q:
        T.tma_store_wait(0)
        T.sync_warp()
        me.shared.q_ring.release(me.turn[0])


@T.macro
def _prepare(sequences: Sequences, behind: Expr, counter: Buffer) -> None:
    """A small launch that zeroes the counter and checks the lengths, while the main one starts."""
    blocks = T.meta_var(T.max(sequences.count, 1))
    with T.Kernel(blocks, threads=WARPGROUP) as block:
        T.pdl_trigger()
        if block == 0:
            counter[0] = 0
        assert_in_range(sequences.variant.op, sequences, behind, block, blocks)


def hopper_attention(variant: AttentionVariant, tiling: Tiling, pairwise: bool) -> Any:
    """With `pairwise`, the bias has a row for each query."""
    Q, K, V, Out, Lse = head_tensors(variant, None, None)
    Sinks, QBounds, KBounds, KVLen, _ = side_tensors(variant)
    Bias, (QScale, KScale, VScale) = bias_tensor(variant), scale_tensors(variant)
    Counter = optional(1, "int32" if variant.ragged else None)
    width, v_width, block_n, stages, consumers, _, through_q = tiling
    rows, readers = tiling.block_m, consumers * WARPGROUP
    bias_tiles = (2, rows if pairwise else 8, block_n)  # A swizzled tile has 8 rows or more.
    posts = QueryTile.SIZE + 3 + 2 * variant.has_scales

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        sinks: Sinks,
        q_bounds: QBounds,
        k_bounds: KBounds,
        kv_len: KVLen,
        bias: Bias,
        q_scale: QScale,
        k_scale: KScale,
        v_scale: VScale,
        out: Out,
        lse: Lse,
        counter: Counter,
        scale_log2: T.float32,
        cap_scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        blocks: T.int32,
        section_heads: T.int32,
    ) -> None:
        T.annotate_pass_configs(consumer.PASS_CONFIGS)
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, None))
        schedule = Schedule(sequences, q, rows, section_heads)
        if variant.ragged:
            _prepare(sequences, behind, counter)
        with T.Kernel(blocks, threads=WARPGROUP + readers, prelude=pipeline.PRELUDE) as block:
            assume_aligned(out)
            q_shared = T.alloc_shared((rows, max(width, v_width * through_q)), q.dtype)
            k_shared = T.alloc_shared((stages, block_n, width), k.dtype)
            v_shared = T.alloc_shared((stages, block_n, v_width), v.dtype)
            out_shared = None if through_q else T.alloc_shared((rows, v_width), out.dtype)
            bias_shared = T.alloc_shared(bias_tiles, bias.dtype) if variant.biased else None
            swizzled = (q_shared, out_shared, bias_shared)
            T.annotate_layout({t: make_swizzled_layout(t) for t in swizzled if t is not None})
            posted = T.alloc_shared((posts,), "int32", scope="shared")
            rings = [pipeline.alloc_ring(slots, readers=readers) for slots in (1, stages, stages)]
            shared = Shared(posted, q_shared, k_shared, v_shared, *rings)
            staged = (
                _Bias(bias, bias_shared, pipeline.alloc_ring(2, readers=readers), pairwise)
                if variant.biased
                else None
            )

            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                pipeline.give_up_registers(consumers)
                if thread < WARP:
                    tensors = (q, k, v, counter if variant.ragged else None)
                    reach, grid = (behind, ahead), (block, blocks)
                    produce(tiling, shared, sequences, schedule, tensors, staged, reach, grid)
            else:
                pipeline.take_registers(consumers)
                results = (sinks, lse, out, q_shared if through_q else out_shared)
                given, scales = (*results, q_scale, k_scale, v_scale), (scale_log2, cap_scale)
                serve = partial(consume, variant, given, staged, scales)
                consumer.for_each_tile(tiling, shared, serve)
                T.tma_store_wait(0)

    return program
