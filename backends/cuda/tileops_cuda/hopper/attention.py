"""Attention on Hopper, on FlashAttention-3's schedule.

The tensor cores are the bound, but a block's exponentials take half as long as its two products,
so the softmax must hide behind them. One block stays on each SM and takes query tiles in turn:

- The producer warp loads `q`, and streams `k` and `v` into two rings with TMA, running ahead
  into the next tile.
- Each consumer warpgroup owns 64 queries. It issues this block's `q·k` and the previous block's
  `p·v` together, and takes the softmax while the second still runs. `p` stays in registers.
- Consumers take turns to issue (ping-pong), so one's softmax overlaps another's products.
"""

from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda.hopper import pipeline
from tileops_cuda.hopper.attention_schedule import QueryTiles
from tileops_cuda.hopper.pipeline import WARP, WARPGROUP, Ring
from tileops_portable.attention import parts
from tileops_portable.attention.parts import AttentionVariant, TileMask
from tileops_portable.language import Buffer, Expr

# Consumer `c` waits for its turn on named barrier `_TURN + c`.
_TURN = 4


@T.macro
def load_tile(
    ring: Ring, step: Expr, source: Buffer, slots: Buffer, corner: tuple[Expr, ...]
) -> None:
    batch, row, head = corner
    _, rows, width = slots.shape
    ring.wait_empty(step)
    T.tma_copy(
        source[batch, row : row + rows, head, 0:width],
        slots[ring.slot(step), :, :],
        barrier=ring.barrier(step),
    )
    ring.commit(step)


@T.macro
def zero_unowned_values(ring: Ring, step: Expr, slots: Buffer, owned: Expr, consumer: Expr) -> None:
    """TMA loads whole blocks, and a weight of 0 would not cancel a NaN past the last key.
    Each consumer writes the same zeros, and so need not wait for another."""
    _, rows, width = slots.shape
    if owned < rows:
        ring.wait_full(step)
        first = T.max(owned, 0) * (width // 8) + T.get_thread_binding() % WARPGROUP
        for turn in T.serial(T.ceildiv(rows * (width // 8) - first, WARPGROUP)):
            vector = first + turn * WARPGROUP
            for d in T.vectorized(8):
                slots[ring.slot(step), vector // (width // 8), vector % (width // 8) * 8 + d] = 0
        T.fence_proxy_async()
        pipeline.sync_consumer(consumer)


def hopper_attention(
    variant: AttentionVariant,
    width: int,
    v_width: int,
    block_m: int,
    block_n: int,
    stages: int,
    out_in_q: bool,
    pin: bool = True,
    q_regs: bool = False,
) -> Any:
    """`width` and `v_width` are the head sizes rounded up to 64; TMA pads with zeros. With
    `out_in_q` the output leaves through `q`'s shared memory, which delays the next `q`."""
    Q, K, V, Sinks, QLen, KVStart, KVLen, Out, Lse = variant.signature(None, None)
    consumers, tile = block_m // 64, (block_m, block_n)
    q_width = max(width, v_width) if out_in_q else width
    by_rows = T.GemmWarpPolicy.FullRow

    def take_turn(consumer: Expr) -> Expr:
        return pipeline.named_sync(_TURN + consumer, 2 * WARPGROUP)

    def pass_turn(consumer: Expr) -> Expr:
        following = T.if_then_else(consumer == consumers - 1, 0, consumer + 1)
        return pipeline.named_arrive(_TURN + following, 2 * WARPGROUP)

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        sinks: Sinks,
        q_len: QLen,
        kv_start: KVStart,
        kv_len: KVLen,
        out: Out,
        lse: Lse,
        scale_log2: T.float32,
        cap_scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
        blocks: T.int32,
        section_heads: T.int32,
    ) -> None:
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True})
        tiles = QueryTiles(q, k, block_m, blocks, section_heads)
        lengths, sizes, reach = (q_len, kv_start, kv_len), (q.shape[1], k.shape[1]), (behind, ahead)
        threads = WARPGROUP * (consumers + 1)
        with T.Kernel(blocks, threads=threads, prelude=pipeline.PRELUDE) as block:
            q_shared = T.alloc_shared((block_m, q_width), variant.dtype)
            k_shared = T.alloc_shared((stages, block_n, width), variant.dtype)
            v_shared = T.alloc_shared((stages, block_n, v_width), variant.dtype)
            out_shared = q_shared if out_in_q else T.alloc_shared((block_m, v_width), variant.dtype)
            T.annotate_layout({tile: make_swizzled_layout(tile) for tile in (q_shared, out_shared)})
            q_held = T.alloc_fragment((block_m, width), variant.dtype) if q_regs else None
            scores = T.alloc_fragment(tile, "float32")
            weights = T.alloc_fragment(tile, variant.dtype)
            output = T.alloc_fragment((block_m, v_width), "float32")
            softmax = parts.alloc_softmax(block_m)
            q_ring = pipeline.alloc_ring(1, consumers)
            k_ring = pipeline.alloc_ring(stages, consumers)
            v_ring = pipeline.alloc_ring(stages, consumers)
            step = T.alloc_var("int32", init=0)
            thread = T.get_thread_binding()

            if thread < WARPGROUP:
                pipeline.give_up_registers(consumers)
                if thread < WARP:
                    for turn in T.serial(tiles.turns(block)):
                        batch, head, kv_head, row = tiles.locate(block, turn)
                        mask = parts.mask_tile(variant, lengths, sizes, reach, batch, row, tile)
                        # Keys go from last to first, so the ragged block is the first.
                        last = mask.first_key + (mask.blocks - 1) * block_n
                        load_tile(k_ring, step, k, k_shared, (batch, last, kv_head))
                        q_ring.wait_empty(turn)
                        T.tma_copy(
                            q[batch, row : row + block_m, head, 0:width],
                            q_shared[:, 0:width],
                            barrier=q_ring.barrier(turn),
                        )
                        q_ring.commit(turn)
                        for done in T.serial(mask.blocks):
                            key = last - done * block_n
                            if done + 1 < mask.blocks:
                                load_tile(
                                    k_ring, step + 1, k, k_shared, (batch, key - block_n, kv_head)
                                )
                            load_tile(v_ring, step, v, v_shared, (batch, key, kv_head))
                            step += 1
            else:
                pipeline.take_registers(consumers)
                consumer = pipeline.consumer_index()
                if consumer == consumers - 1:
                    pass_turn(consumer)
                for turn in T.serial(tiles.turns(block)):
                    batch, head, kv_head, row = tiles.locate(block, turn)
                    mask = parts.mask_tile(variant, lengths, sizes, reach, batch, row, tile)
                    last = mask.first_key + (mask.blocks - 1) * block_n

                    q_ring.wait_full(turn)
                    if q_regs:
                        T.copy(q_shared[:, 0:width], q_held)
                    k_ring.wait_full(step)
                    take_turn(consumer)
                    T.wgmma_gemm(
                        q_held if q_regs else q_shared[:, 0:width],
                        k_shared[k_ring.slot(step), :, :],
                        scores,
                        False,
                        True,
                        by_rows,
                        True,
                    )
                    pass_turn(consumer)
                    parts.reset_softmax(softmax)
                    T.clear(output)
                    pipeline.finish_wgmma(0, scores)
                    k_ring.release(step)
                    if q_regs and not out_in_q:
                        q_ring.release(turn)
                    parts.apply_softcap(variant, scores, cap_scale)
                    parts.apply_mask(mask, scores, last)
                    parts.softmax_step(softmax, scores, scale_log2)
                    T.copy(scores, weights)
                    if variant.kv_len is not None:
                        zero_unowned_values(v_ring, step, v_shared, mask.key_end - last, consumer)

                    for done in T.serial(1, mask.blocks):
                        k_ring.wait_full(step + 1)
                        take_turn(consumer)
                        T.wgmma_gemm(
                            q_held if q_regs else q_shared[:, 0:width],
                            k_shared[k_ring.slot(step + 1), :, :],
                            scores,
                            False,
                            True,
                            by_rows,
                            True,
                        )
                        parts.rescale_output(softmax, output)
                        v_ring.wait_full(step)
                        T.wgmma_gemm(
                            weights, v_shared[v_ring.slot(step), :, :], output, policy=by_rows
                        )
                        pass_turn(consumer)
                        pipeline.finish_wgmma(1, scores)
                        k_ring.release(step + 1)
                        parts.apply_softcap(variant, scores, cap_scale)
                        parts.apply_mask(mask, scores, last - done * block_n)
                        parts.softmax_step(softmax, scores, scale_log2)
                        if pin:
                            pipeline.pin(scores)
                            v_ring.wait_full(step)
                        pipeline.finish_wgmma(0, output)
                        v_ring.release(step)
                        T.copy(scores, weights)
                        step += 1

                    if not out_in_q and not q_regs:
                        q_ring.release(turn)
                    parts.rescale_output(softmax, output)
                    v_ring.wait_full(step)
                    T.wgmma_gemm(weights, v_shared[v_ring.slot(step), :, :], output, policy=by_rows)
                    parts.finish_softmax(variant, softmax, mask, sinks, lse, (batch, head, row))
                    pipeline.wait_for_store(consumer)
                    pipeline.finish_wgmma(0, output)
                    v_ring.release(step)
                    step += 1

                    parts.normalise_output(variant, softmax, mask, output)
                    T.copy(output, out_shared[:, 0:v_width])
                    pipeline.store_rows(out_shared, v_width, consumer, out, (batch, row, head, 0))
                    if out_in_q:
                        T.tma_store_wait(0)
                        T.sync_warp()
                        q_ring.release(turn)
                T.tma_store_wait(0)

    return program
