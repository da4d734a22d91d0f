"""Attention on Hopper, on FlashAttention-3's schedule.

The tensor cores are the bound, but a block's exponentials take half as long as its two products,
so the softmax must hide behind them. One block stays on each SM and takes query tiles in turn:

- The producer warp works out each tile and posts it with `q`. It streams `k` and `v` into two
  rings with TMA, running ahead into the next tile.
- Each consumer warpgroup owns 64 queries. It issues this block's `q·k` and the previous block's
  `p·v` together, and takes the softmax while the second still runs. `p` stays in registers.
- Consumers take turns to issue (ping-pong), so one's softmax overlaps another's products.
  With heads of 64 a softmax is as long as its products, and a third consumer may join them.
"""

from dataclasses import dataclass, fields
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.attention.forward import Tiling
from tileops_cuda.attention.programs import transfers
from tileops_cuda.attention.programs.schedule import Schedule, locate, next_item
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.bounds import assert_in_range, blocks_per_sequence
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.programs.mask import QueryTile, Reach, query_tile
from tileops_portable.attention.programs.sequences import QUERIES, Sequences
from tileops_portable.attention.programs.signature import head_tensors, side_tensors
from tileops_portable.attention.programs.softmax import Scales
from tileops_portable.attention.programs.transfers import KeySource
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque, optional

# Consumer `c` waits for its turn on named barrier `_TURN + c`.
_TURN = 4
# A posted tile is its corner and then these. Having no blocks means that the work is done.
_POSTED = [field.name for field in fields(QueryTile)]
_BLOCKS = 3 + _POSTED.index("blocks")


@dataclass(frozen=True)
class _Shared:
    posted: Buffer
    q: Buffer
    k: Buffer
    v: Buffer
    out: Buffer
    q_ring: Ring
    k_ring: Ring
    v_ring: Ring


def _post(posted: Buffer, corner: tuple[Expr, ...], tile: QueryTile) -> None:
    for index, value in enumerate((*corner, *(getattr(tile, name) for name in _POSTED))):
        T.buffer_store(posted, value, [index])


def _read_posted(posted: Buffer) -> tuple[tuple[Expr, ...], QueryTile]:
    values = [opaque(pipeline.uniform(posted[index])) for index in range(3 + len(_POSTED))]
    return tuple(values[:3]), QueryTile(*values[3:])


@T.macro
def produce(
    tiling: Tiling,
    shared: _Shared,
    sequences: Sequences,
    schedule: Schedule,
    tensors: tuple[Buffer, ...],
    reach: Reach,
    grid: tuple[Expr, Expr],
) -> None:
    q, k, v, counter = tensors
    block, blocks = grid
    q_ring, k_ring, v_ring = shared.q_ring, shared.k_ring, shared.v_ring
    block_n, piece = tiling.block_n, tiling.piece
    item = T.alloc_var("int32", init=block)
    turn = T.alloc_var("int32", init=0)
    step = T.alloc_var("int32", init=0)
    while item < schedule.count:
        slot, head = locate(schedule, item)
        span, row = sequences.find(QUERIES, tiling.block_m, slot)
        tile = query_tile(span, reach, row, tiling.block_m, block_n, piece)
        if tile.owned_rows > 0 if sequences.variant.varlen else True:
            source = KeySource(sequences, span, k, v, divide(head, divide(q.shape[2], k.shape[2])))
            # Keys go from last to first, so that the ragged block is the first.
            last = opaque(tile.first_key + (tile.blocks - 1) * block_n)
            transfers.load_keys(k_ring, step, source, k, last, shared.k, piece)
            q_ring.wait_empty(turn)
            _post(shared.posted, (span.batch, row, head), tile)
            T.tma_copy(
                transfers.head_rows(q, span.batch, row, head, (tiling.block_m, tiling.width)),
                shared.q[:, 0 : tiling.width],
                barrier=q_ring.barrier(turn),
            )
            q_ring.commit(turn)
            for done in T.serial(tile.blocks):
                key = opaque(last - done * block_n)
                if done + 1 < tile.blocks:
                    transfers.load_keys(k_ring, step + 1, source, k, key - block_n, shared.k, piece)
                transfers.load_keys(v_ring, step, source, v, key, shared.v, piece)
                step += 1
            turn += 1
        item = next_item(block, blocks, turn, counter)
    q_ring.wait_empty(turn)
    shared.posted[_BLOCKS] = 0
    q_ring.commit(turn)


def _take_turn(consumer: Expr) -> Expr:
    return pipeline.named_sync(_TURN + consumer, 2 * WARPGROUP)


def _pass_turn(consumer: Expr, consumers: int) -> Expr:
    barrier = _TURN + 1 - consumer if consumers == 2 else _TURN + (consumer + 1) % consumers
    return pipeline.named_arrive(barrier, 2 * WARPGROUP)


@T.macro
def consume(
    variant: AttentionVariant,
    tiling: Tiling,
    shared: _Shared,
    tensors: tuple[Buffer, ...],
    scales: Scales,
) -> None:
    sinks, out, lse = tensors
    q_ring, k_ring, v_ring = shared.q_ring, shared.k_ring, shared.v_ring
    width, v_width, block_n = tiling.width, tiling.v_width, tiling.block_n
    q_held = T.alloc_fragment((tiling.block_m, width), variant.dtype) if tiling.holds_q else None
    scores = T.alloc_fragment((tiling.block_m, block_n), "float32")
    weights = T.alloc_fragment((tiling.block_m, block_n), variant.dtype)
    output = T.alloc_fragment((tiling.block_m, v_width), "float32")
    softmax = online.alloc_softmax(tiling.block_m)
    turn = T.alloc_var("int32", init=0)
    step = T.alloc_var("int32", init=0)
    consumer = pipeline.consumer_index()
    queries = T.meta_var(q_held if tiling.holds_q else shared.q[:, 0:width])

    if consumer == tiling.consumers - 1:
        _pass_turn(consumer, tiling.consumers)
    q_ring.wait_full(turn)
    while pipeline.uniform(shared.posted[_BLOCKS]) > 0:
        corner, tile = _read_posted(shared.posted)
        last = opaque(tile.first_key + (tile.blocks - 1) * block_n)
        if tiling.holds_q:
            T.copy(shared.q[:, 0:width], q_held)
        k_ring.wait_full(step)
        _take_turn(consumer)
        T.wgmma_gemm(
            queries,
            shared.k[k_ring.slot(step), :, :],
            scores,
            transpose_B=True,
            policy=BY_ROWS,
            clear_accum=True,
        )
        _pass_turn(consumer, tiling.consumers)
        online.reset_softmax(softmax)
        T.clear(output)
        pipeline.finish_wgmma(0, scores)
        k_ring.release(step)
        if tiling.holds_q:
            q_ring.release(turn)
        online.softmax_step(variant, softmax, tile, scores, last, scales)
        T.copy(scores, weights)
        if variant.ragged_keys:
            v_ring.wait_full(step)
            transfers.zero_unused_rows(
                shared.v, (v_ring.slot(step),), 0, tile.key_end - last, consumer
            )

        for done in T.serial(1, tile.blocks):
            k_ring.wait_full(step + 1)
            _take_turn(consumer)
            keys = T.meta_var(shared.k[k_ring.slot(step + 1), :, :])
            T.wgmma_gemm(queries, keys, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
            online.rescale_output(softmax, output)
            v_ring.wait_full(step)
            T.wgmma_gemm(weights, shared.v[v_ring.slot(step), :, :], output, policy=BY_ROWS)
            _pass_turn(consumer, tiling.consumers)
            pipeline.finish_wgmma(1, scores)
            k_ring.release(step + 1)
            online.softmax_step(variant, softmax, tile, scores, last - done * block_n, scales)
            # This wait is over already. Its branch keeps ptxas from moving the next one above
            # the softmax, which would end the overlap.
            pipeline.pin(scores)
            v_ring.wait_full(step)
            pipeline.finish_wgmma(0, output)
            v_ring.release(step)
            T.copy(scores, weights)
            step += 1

        if tiling.narrow and not tiling.holds_q:
            q_ring.release(turn)
        online.rescale_output(softmax, output)
        v_ring.wait_full(step)
        T.wgmma_gemm(weights, shared.v[v_ring.slot(step), :, :], output, policy=BY_ROWS)
        online.finish_softmax(variant, softmax, tile, sinks, lse, corner, scales[0])
        pipeline.wait_for_store(consumer)
        pipeline.finish_wgmma(0, output)
        v_ring.release(step)
        step += 1
        online.rescale_output(softmax, output)
        online.clear_padding(variant, tile, output)
        rows = tile.owned_rows if variant.varlen else None
        transfers.store_tile(output, shared.out, out, corner, rows, consumer)
        if not tiling.narrow:
            T.tma_store_wait(0)
            T.sync_warp()
            q_ring.release(turn)
        turn += 1
        q_ring.wait_full(turn)
    T.tma_store_wait(0)


@T.macro
def _prepare(sequences: Sequences, behind: Expr, counter: Buffer) -> None:
    """A small launch that zeroes the counter and checks the lengths, while the main one starts."""
    blocks = T.meta_var(T.max(sequences.count, 1) * blocks_per_sequence(sequences))
    with T.Kernel(blocks, threads=WARPGROUP) as block:
        T.pdl_trigger()
        if block == 0:
            counter[0] = 0
        assert_in_range(sequences.variant.op, sequences, behind, block, blocks)


def hopper_attention(variant: AttentionVariant, tiling: Tiling) -> Any:
    Q, K, V, Out, Lse = head_tensors(variant, None, None)
    Sinks, QBounds, KBounds, KVLen, Table = side_tensors(variant)
    Counter = optional(1, "int32" if variant.ragged else None)
    width, v_width, block_n, stages, _, consumers = tiling
    threads = WARPGROUP * (1 + consumers)
    q_width = width if tiling.narrow else max(width, v_width)

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        sinks: Sinks,
        q_bounds: QBounds,
        k_bounds: KBounds,
        kv_len: KVLen,
        block_table: Table,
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
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True})
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, block_table))
        schedule = Schedule(sequences, q, tiling.block_m, section_heads)
        if variant.ragged:
            _prepare(sequences, behind, counter)
        with T.Kernel(blocks, threads=threads, prelude=pipeline.PRELUDE) as block:
            assume_aligned(out)
            q_shared = T.alloc_shared((tiling.block_m, q_width), variant.dtype)
            k_shared = T.alloc_shared((stages, block_n, width), variant.dtype)
            v_shared = T.alloc_shared((stages, block_n, v_width), variant.dtype)
            out_shared = (
                T.alloc_shared((tiling.block_m, v_width), variant.dtype) if tiling.narrow else None
            )
            T.annotate_layout(
                {t: make_swizzled_layout(t) for t in (q_shared, out_shared) if t is not None}
            )
            posted = T.alloc_shared((3 + len(_POSTED),), "int32", scope="shared")
            rings = [
                pipeline.alloc_ring(slots, readers=consumers * WARPGROUP)
                for slots in (1, stages, stages)
            ]
            shared = _Shared(
                posted,
                q_shared,
                k_shared,
                v_shared,
                out_shared if tiling.narrow else q_shared,
                *rings,
            )

            thread = T.get_thread_binding()
            if thread < WARPGROUP:
                pipeline.give_up_registers(consumers)
                if thread < WARP:
                    tensors = (q, k, v, counter if variant.ragged else None)
                    produce(
                        tiling,
                        shared,
                        sequences,
                        schedule,
                        tensors,
                        (behind, ahead),
                        (block, blocks),
                    )
            else:
                pipeline.take_registers(consumers)
                consume(variant, tiling, shared, (sinks, out, lse), (scale_log2, cap_scale))

    return program
