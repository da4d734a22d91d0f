"""Attention for any GPU, on FlashAttention-2's schedule.

The tensor cores are the bound: each loaded key serves `block_m` queries, and no score reaches
memory. A block keeps one head's tile of queries and walks the keys that they see, while the next
keys load. Each warp owns whole rows, so the softmax needs no exchange between warps and the
weights stay in registers. Tiles with the most keys start first.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention import parts
from tileops_portable.attention.parts import AttentionVariant
from tileops_portable.language import assume_aligned


def tile_width(dim: int) -> int:
    """Channels in a tile: the head size, padded with zeros to what a swizzled layout takes."""
    return -(-dim // 32) * 32


def flash_attention(
    variant: AttentionVariant,
    dim: int,
    v_dim: int,
    block_m: int,
    block_n: int,
    stages: int,
    threads: int,
) -> Any:
    Q, K, V, Sinks, QLen, KVStart, KVLen, Out, Lse = variant.signature(dim, v_dim)
    width, v_width = tile_width(dim), tile_width(v_dim)
    by_rows = T.GemmWarpPolicy.FullRow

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
    ) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        batches, queries, heads, _ = q.shape
        row_tiles = T.ceildiv(queries, block_m)
        with T.Kernel(batches * row_tiles * heads, threads=threads) as item:
            assume_aligned(q, k, v, out)
            q_shared = T.alloc_shared((block_m, width), variant.dtype)
            k_shared = T.alloc_shared((block_n, width), variant.dtype)
            v_shared = T.alloc_shared((block_n, v_width), variant.dtype)
            scores = T.alloc_fragment((block_m, block_n), "float32")
            weights = T.alloc_fragment((block_m, block_n), variant.dtype)
            output = T.alloc_fragment((block_m, v_width), "float32")
            softmax = parts.alloc_softmax(block_m)

            head = item % heads
            kv_head = head // (heads // k.shape[2])
            row = (row_tiles - 1 - item // heads % row_tiles) * block_m
            batch = item // heads // row_tiles
            lengths, sizes = (q_len, kv_start, kv_len), (queries, k.shape[1])
            mask = parts.mask_tile(
                variant, lengths, sizes, (behind, ahead), batch, row, (block_m, block_n)
            )
            T.assume(T.And(batch >= 0, batch < batches))
            T.assume(T.And(kv_head >= 0, kv_head < k.shape[2]))

            T.copy(q[batch, row : row + block_m, head, 0:width], q_shared)
            T.clear(output)
            parts.reset_softmax(softmax)
            for block in T.Pipelined(mask.blocks, num_stages=stages):
                key = T.meta_var(mask.first_key + block * block_n)
                T.copy(k[batch, key : key + block_n, kv_head, 0:width], k_shared)
                T.gemm(q_shared, k_shared, scores, False, True, by_rows, clear_accum=True)
                parts.apply_softcap(variant, scores, cap_scale)
                parts.apply_mask(mask, scores, key)
                parts.softmax_step(softmax, scores, scale_log2)
                T.copy(scores, weights)
                parts.rescale_output(softmax, output)
                # Values past the end are zeroed: a weight of 0 would not cancel a NaN.
                for j, d in T.Parallel(block_n, v_width):
                    v_shared[j, d] = T.if_then_else(
                        key + j < mask.key_end, v[batch, key + j, kv_head, d], 0
                    )
                T.gemm(weights, v_shared, output, policy=by_rows)
            parts.finish_softmax(variant, softmax, mask, sinks, lse, (batch, head, row))
            parts.normalise_output(variant, softmax, mask, output)
            T.copy(output, out[batch, row : row + block_m, head, 0:v_width])

    return program
