"""Attention for any GPU, on FlashAttention-2's schedule.

The tensor cores are the bound: each loaded key serves `block_m` queries, and no score reaches
memory. A block keeps one head's tile of queries and walks the keys that they see: values
load during `q·k`, and the next keys during `p·v`. Each warp owns whole rows, so the softmax needs no exchange between warps and the
weights stay in registers. Tiles with the most keys start first.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention import parts
from tileops_portable.attention.parts import AttentionVariant
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque


def tile_width(dim: int) -> int:
    """Channels in a tile: the head size, padded with zeros to what a swizzled layout takes."""
    return -(-dim // 32) * 32


@T.macro
def start_loading(tensor: Buffer, source: tuple[Expr, Expr], key: Expr, tile: Buffer) -> None:
    batch, head = source
    rows, width = tile.shape
    T.async_copy(tensor[batch, key : key + rows, head, 0:width], tile)


@T.macro
def finish_loading() -> None:
    """Past this point the loads have landed, and every warp is done with the previous tile."""
    T.ptx_wait_group(0)
    T.sync_threads()


@T.macro
def zero_unowned_values(tile: Buffer, owned: Expr) -> None:
    """A weight of 0 would not cancel a NaN past the sequence's last key."""
    if owned < tile.shape[0]:
        for j, d in T.Parallel(*tile.shape):
            tile[j, d] = T.if_then_else(j < owned, tile[j, d], 0)
        T.sync_threads()


def flash_attention(
    variant: AttentionVariant,
    dim: int,
    v_dim: int,
    block_m: int,
    block_n: int,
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
        T.annotate_pass_configs(
            {"tl.enable_fast_math": True, "tl.disable_thread_storage_sync": True}
        )
        batches, queries, heads, _ = q.shape
        row_tiles = T.ceildiv(queries, block_m)
        with T.Kernel(batches * row_tiles * heads, threads=threads) as item:
            assume_aligned(q, k, v, out)
            q_shared = T.alloc_shared((block_m, max(width, v_width)), variant.dtype)
            k_shared = T.alloc_shared((block_n, width), variant.dtype)
            v_shared = T.alloc_shared((block_n, v_width), variant.dtype)
            scores = T.alloc_fragment((block_m, block_n), "float32")
            weights = T.alloc_fragment((block_m, block_n), variant.dtype)
            output = T.alloc_fragment((block_m, v_width), "float32")
            softmax = parts.alloc_softmax(block_m)

            rank = divide(item, heads)
            batch = divide(rank, row_tiles)
            head = opaque(item - rank * heads)
            kv_head = divide(head, divide(heads, k.shape[2]))
            row = opaque((batch + 1) * row_tiles - 1 - rank) * block_m
            lengths, sizes = (q_len, kv_start, kv_len), (queries, k.shape[1])
            mask = parts.mask_tile(
                variant, lengths, sizes, (behind, ahead), batch, row, (block_m, block_n)
            )
            T.assume(mask.first_key >= 0)
            T.assume(T.And(batch >= 0, batch < batches))
            T.assume(T.And(kv_head >= 0, kv_head < k.shape[2]))

            source = (batch, kv_head)
            T.async_copy(q[batch, row : row + block_m, head, 0:width], q_shared[:, 0:width])
            start_loading(k, source, mask.first_key, k_shared)
            T.clear(output)
            parts.reset_softmax(softmax)
            for block in T.serial(mask.blocks):
                key = mask.first_key + block * block_n
                finish_loading()
                start_loading(v, source, key, v_shared)
                T.gemm(
                    q_shared[:, 0:width], k_shared, scores, False, True, by_rows, clear_accum=True
                )
                parts.apply_softcap(variant, scores, cap_scale)
                parts.apply_mask(mask, scores, key)
                finish_loading()
                if block + 1 < mask.blocks:
                    start_loading(k, source, key + block_n, k_shared)
                if variant.kv_len is not None:
                    zero_unowned_values(v_shared, mask.key_end - key)
                parts.softmax_step(softmax, scores, scale_log2)
                parts.rescale_output(softmax, output)
                T.copy(scores, weights)
                T.gemm(weights, v_shared, output, policy=by_rows)

            parts.finish_softmax(variant, softmax, mask, sinks, lse, (batch, head, row))
            parts.normalise_output(variant, softmax, mask, output)
            T.sync_threads()
            T.copy(output, q_shared[:, 0:v_width])
            T.sync_threads()
            T.copy(q_shared[:, 0:v_width], out[batch, row : row + block_m, head, 0:v_width])

    return program
