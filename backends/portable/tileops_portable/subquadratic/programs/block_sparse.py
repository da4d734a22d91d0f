"""Causal attention over each token's own blocks of keys.

No two tokens share their keys, so reading those from the L2 cache is the bound. A tile holds one
token's queries for the heads that share a key head, and one warp walks its blocks. Many such warps
fit on a processor, and hide each other's loads.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs import transfers
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.programs.mask import QueryTile
from tileops_portable.attention.programs.signature import head_tensors
from tileops_portable.attention.programs.transfers import Team
from tileops_portable.attention.variant import AttentionVariant, tile_width
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    copy_layout,
    divide,
    opaque,
    strided,
    warp_size,
)
from tileops_portable.subquadratic.block_sparse import TILE_HEADS
from tileops_portable.subquadratic.programs.tiles import split


@T.macro
def _start_loading_keys(
    tensor: Buffer, corner: transfers.Corner, end: Expr, shared: Buffer
) -> None:
    """The rows from `end` on become zeros: a weight of 0 would not cancel a NaN in them."""
    batch, key, head = corner
    for j, d in transfers.gather(shared.shape, Team(T.get_thread_extent(), None)):
        shared[j, d] = T.if_then_else(key + j < end, tensor[batch, key + j, head, d], 0)
    T.ptx_commit_group()


def _first_key(index: Expr, blocks: Expr, block_size: Expr) -> Expr:
    """Of a selected block, or of the block after the last, if there is no such block."""
    known = T.And(index >= 0, index < T.cast(blocks, index.dtype))
    return opaque(T.if_then_else(known, T.cast(index, "int32"), blocks) * block_size)


def block_sparse_attention(dtype: str, index_dtype: str, dim: int, v_dim: int, block_n: int) -> Any:
    variant = AttentionVariant(dtype)
    Q, K, V, Out, _ = head_tensors(variant, dim, v_dim)
    Indices = strided("indices", (*Q.shape[:2], K.shape[2], None), index_dtype)
    width, v_width = tile_width(dim), tile_width(v_dim)

    @T.prim_func
    def program(
        q: Q, k: K, v: V, indices: Indices, out: Out, block_size: T.int32, scale_log2: T.float32
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        (batches, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
        tiles = T.ceildiv(heads // kv_heads, TILE_HEADS)
        with T.Kernel(batches * kv_heads * queries * tiles, threads=warp_size()) as item:
            assume_aligned(q, k, v, out)
            q_shared = T.alloc_shared((TILE_HEADS, max(width, v_width)), dtype)
            k_shared = T.alloc_shared((block_n, width), dtype)
            v_shared = T.alloc_shared((block_n, v_width), dtype)
            scores = T.alloc_fragment((TILE_HEADS, block_n), "float32")
            weights = T.alloc_fragment((TILE_HEADS, block_n), dtype)
            output = T.alloc_fragment((TILE_HEADS, v_width), "float32")
            totals = T.alloc_fragment((TILE_HEADS,), "float32")
            softmax = online.alloc_softmax(TILE_HEADS)

            # Neighbouring blocks share a key head, whose keys then stay in the cache.
            token, part = split(item, tiles)
            pair, query = split(token, queries)
            batch, kv_head = split(pair, kv_heads)
            T.assume(T.And(batch < k.shape[0], kv_head < kv_heads))
            group = divide(heads, kv_heads)
            head, rows = (
                opaque(kv_head * group + part * TILE_HEADS),
                opaque(group - part * TILE_HEADS),
            )
            T.assume(head >= 0)
            seen = opaque(keys - queries + query + 1)
            blocks = divide(keys + block_size - 1, block_size)

            for i, d in transfers.gather((TILE_HEADS, width), Team(warp_size(), None)):
                q_shared[i, d] = q[batch, query, head + i, d]
            T.ptx_commit_group()
            T.clear(output)
            online.reset_softmax(softmax)
            for entry in T.serial(indices.shape[3]):
                start = _first_key(indices[batch, query, kv_head, entry], blocks, block_size)
                end = opaque(T.max(T.min(start + block_size, seen), start))
                tile = QueryTile(
                    blocks=None,
                    owned_rows=TILE_HEADS,
                    live_rows=1,
                    first_key=start,
                    key_end=end,
                    low=0,
                    high=end,
                )
                for piece in T.serial(T.ceildiv(end - start, block_n)):
                    key = opaque(start + piece * block_n)
                    T.assume(T.And(key >= 0, end <= keys))
                    _start_loading_keys(k, (batch, key, kv_head), end, k_shared)
                    _start_loading_keys(v, (batch, key, kv_head), end, v_shared)
                    transfers.finish_loading(in_flight=1)
                    T.gemm(
                        q_shared[:, 0:width],
                        k_shared,
                        scores,
                        transpose_B=True,
                        policy=BY_ROWS,
                        clear_accum=True,
                    )
                    online.softmax_step(variant, softmax, tile, scores, key, (scale_log2, 0))
                    online.rescale_output(softmax, output)
                    T.copy(scores, weights)
                    transfers.finish_loading()
                    T.gemm(weights, v_shared, output, policy=BY_ROWS)
                    T.sync_threads()
            T.reduce_sum(softmax.lane_totals, totals, dim=1)
            for i in T.Parallel(TILE_HEADS):
                softmax.rescale[i] = T.if_then_else(totals[i] == 0, T.float32(0), 1 / totals[i])
            online.rescale_output(softmax, output)
            transfers.finish_loading()  # A token with no key has not waited for its queries.
            T.copy(output, q_shared[:, 0:v_width])
            T.sync_threads()
            for i, d in T.Parallel(
                TILE_HEADS, v_width, loop_layout=copy_layout((TILE_HEADS, v_width))
            ):
                if i < rows:
                    out[batch, query, head + i, d] = q_shared[i, d]

    return program
