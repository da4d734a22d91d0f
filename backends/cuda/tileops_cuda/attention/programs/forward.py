"""Attention over whole tiles of one head on Hopper: training, and prompts with no cache.

One block stays on each SM and takes query tiles in turn. `producer.py` loads them with TMA, running
ahead into the next tile, and `consumer.py` has the other side.

With FP8, `q·k` runs at twice the rate. `p·v` stays in 16 bits, since weights in FP8 would be off by
up to 6%.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.attention.programs import consumer, lazy_softmax, producer, transfers
from tileops_cuda.attention.programs.consumer import Consumer, Shared
from tileops_cuda.attention.programs.producer import StagedBias
from tileops_cuda.attention.programs.schedule import Schedule
from tileops_cuda.attention.tiling import Tiling
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.bounds import assert_in_range
from tileops_portable.attention.programs.mask import QueryTile
from tileops_portable.attention.programs.scoring import (
    Scoring,
    bias_tensor,
    finish_scores,
    read_scoring,
    scale_tensors,
)
from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.programs.signature import head_tensors, side_tensors
from tileops_portable.attention.programs.softmax import Scales
from tileops_portable.attention.programs.transfers import Corner
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.language import Buffer, Expr, assume_aligned, optional


@dataclass(frozen=True)
class _Queries:
    """Which of a tile's queries each of its rows holds."""

    tiling: Tiling

    def __getitem__(self, row: Expr) -> Expr:
        return row % self.tiling.queries


@T.macro
def _weigh(
    me: Consumer,
    scoring: Scoring,
    tile: QueryTile,
    bias: StagedBias | None,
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
    tiles, queries = T.meta_var((me.scores, me.weights)), _Queries(me.tiling)
    if scoring.variant.softcap:  # Its softmax is longer, and must not wait for the last product.
        lazy_softmax.add_block(
            me.softmax, tile, me.scores, key, scoring.exponent, queries, scoring.late_sign, first
        )
        consumer.hand_over_weights(me, first)
    else:
        if not first:
            consumer.free_weights(me)
        lazy_softmax.add_block_hopefully(
            me.softmax, tile, tiles, key, scoring.exponent, queries, scoring.late_sign, first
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
    online.finish_softmax(
        scoring.variant, me.softmax, tile, *tensors, corner, scoring.exponent, me.tiling.heads
    )
    if "v" in scoring.variant.scaled:
        for i in T.Parallel(me.tiling.block_m):
            me.softmax.rescale[i] *= scoring.v_scale
    pipeline.wait_for_store(me.index)


@T.macro
def consume(
    variant: AttentionVariant,
    tensors: tuple[Buffer, ...],
    bias: StagedBias | None,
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
    online.clear_padding(variant, tile, me.output, _Queries(me.tiling))
    rows = tile.owned_rows if variant.varlen else None
    transfers.store_tile(me.tiling, me.output, out_shared, out, corner, rows, me.index)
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
    width, v_width, block_n, stages, consumers, _, through_q, cluster, *_ = tiling
    rows, readers = tiling.block_m, consumers * WARPGROUP
    bias_tiles = (2, rows if pairwise else 8, block_n)  # A swizzled tile has 8 rows or more.
    launch = {
        "prelude": pipeline.PRELUDE + producer.PRELUDE,
        "cluster_dims": cluster if cluster > 1 else None,
    }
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
        schedule = Schedule(sequences, q, tiling, section_heads)
        if variant.ragged:
            _prepare(sequences, behind, counter)
        with T.Kernel(blocks, threads=WARPGROUP + readers, **launch) as block:
            assume_aligned(out)
            q_shared = T.alloc_shared((rows, max(width, v_width * through_q)), q.dtype)
            k_shared = T.alloc_shared((stages, block_n, width), k.dtype)
            v_shared = T.alloc_shared((stages, block_n, v_width), v.dtype)
            out_shared = None if through_q else T.alloc_shared((rows, v_width), out.dtype)
            bias_shared = T.alloc_shared(bias_tiles, bias.dtype) if variant.biased else None
            swizzled = (q_shared, out_shared, bias_shared)
            T.annotate_layout({t: make_swizzled_layout(t) for t in swizzled if t is not None})
            posted = T.alloc_shared((posts,), "int32", scope="shared")
            q_ring = pipeline.alloc_ring(1, readers=readers)
            rings = [pipeline.alloc_ring(stages, readers=readers, cluster=cluster) for _ in "kv"]
            shared = Shared(posted, q_shared, k_shared, v_shared, q_ring, *rings)
            route = producer.alloc_route()
            staged = (
                StagedBias(bias, bias_shared, pipeline.alloc_ring(2, readers=readers), pairwise)
                if variant.biased
                else None
            )

            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                pipeline.give_up_registers(consumers)
                if thread < WARP:
                    tensors = (q, k, counter if variant.ragged else None)
                    reach, grid = (behind, ahead), (block, blocks)
                    producer.plan(tiling, shared, route, sequences, schedule, tensors, reach, grid)
                elif thread < 2 * WARP:
                    producer.stream(tiling, shared, route, k, v, staged)
            else:
                pipeline.take_registers(consumers)
                results = (sinks, lse, out, q_shared if through_q else out_shared)
                given, scales = (*results, q_scale, k_scale, v_scale), (scale_log2, cap_scale)
                serve = partial(consume, variant, given, staged, scales)
                consumer.for_each_tile(tiling, shared, serve)
                T.tma_store_wait(0)
            if cluster > 1:  # A block must outlive its neighbour's arrivals on its barriers.
                T.cluster_sync()

    return program
