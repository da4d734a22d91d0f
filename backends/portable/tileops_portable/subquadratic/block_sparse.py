"""Causal attention over each token's own blocks of keys.

No two tokens share their keys, so reading those from the L2 cache is the bound. A tile holds one
token's queries for the heads that share a key head, and one warp walks its blocks. Many such warps
fit on a processor, and hide each other's loads.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops.backend import Call, Config, Launcher
from tileops_portable.attention import softmax as online
from tileops_portable.attention import transfers
from tileops_portable.attention.forward import BY_ROWS
from tileops_portable.attention.mask import QueryTile
from tileops_portable.attention.problem import MAX_LENGTH, positive_scale
from tileops_portable.attention.transfers import Team
from tileops_portable.attention.variant import ALIGN, AttentionVariant, tile_width
from tileops_portable.language import (
    LOG2_E,
    Buffer,
    Expr,
    assume_aligned,
    copy_layout,
    divide,
    opaque,
    strided,
    warp_size,
)
from tileops_portable.operands import adapted, reader
from tileops_portable.subquadratic.tiles import split
from tileops_portable.target import MAX_EXTENT, TileKernel, ceil_div, dtype_name

_HEADS = 16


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
    Q, K, V, Out, _ = variant.tensors(dim, v_dim)
    Indices = strided("indices", (*Q.shape[:2], K.shape[2], None), index_dtype)
    width, v_width = tile_width(dim), tile_width(v_dim)

    @T.prim_func
    def program(
        q: Q, k: K, v: V, indices: Indices, out: Out, block_size: T.int32, scale_log2: T.float32
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        (batches, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
        tiles = T.ceildiv(heads // kv_heads, _HEADS)
        with T.Kernel(batches * kv_heads * queries * tiles, threads=warp_size()) as item:
            assume_aligned(q, k, v, out)
            q_shared = T.alloc_shared((_HEADS, max(width, v_width)), dtype)
            k_shared = T.alloc_shared((block_n, width), dtype)
            v_shared = T.alloc_shared((block_n, v_width), dtype)
            scores = T.alloc_fragment((_HEADS, block_n), "float32")
            weights = T.alloc_fragment((_HEADS, block_n), dtype)
            output = T.alloc_fragment((_HEADS, v_width), "float32")
            totals = T.alloc_fragment((_HEADS,), "float32")
            softmax = online.alloc_softmax(_HEADS)

            # Neighbouring blocks share a key head, whose keys then stay in the cache.
            token, part = split(item, tiles)
            pair, query = split(token, queries)
            batch, kv_head = split(pair, kv_heads)
            T.assume(T.And(batch < k.shape[0], kv_head < kv_heads))
            group = divide(heads, kv_heads)
            head, rows = opaque(kv_head * group + part * _HEADS), opaque(group - part * _HEADS)
            T.assume(head >= 0)
            seen = opaque(keys - queries + query + 1)
            blocks = divide(keys + block_size - 1, block_size)

            for i, d in transfers.gather((_HEADS, width), Team(warp_size(), None)):
                q_shared[i, d] = q[batch, query, head + i, d]
            T.ptx_commit_group()
            T.clear(output)
            online.reset_softmax(softmax)
            for entry in T.serial(indices.shape[3]):
                start = _first_key(indices[batch, query, kv_head, entry], blocks, block_size)
                end = opaque(T.max(T.min(start + block_size, seen), start))
                tile = QueryTile(_HEADS, 1, start, end, None, 0, end)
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
                        False,
                        True,
                        BY_ROWS,
                        clear_accum=True,
                    )
                    online.softmax_step(variant, softmax, tile, scores, key, (scale_log2, 0))
                    online.rescale_output(softmax, output)
                    T.copy(scores, weights)
                    transfers.finish_loading()
                    T.gemm(weights, v_shared, output, policy=BY_ROWS)
                    T.sync_threads()
            T.reduce_sum(softmax.lane_totals, totals, dim=1)
            for i in T.Parallel(_HEADS):
                softmax.rescale[i] = T.if_then_else(totals[i] == 0, T.float32(0), 1 / totals[i])
            online.rescale_output(softmax, output)
            transfers.finish_loading()  # A token with no key has not waited for its queries.
            T.copy(output, q_shared[:, 0:v_width])
            T.sync_threads()
            for i, d in T.Parallel(_HEADS, v_width, loop_layout=copy_layout((_HEADS, v_width))):
                if i < rows:
                    out[batch, query, head + i, d] = q_shared[i, d]

    return program


class BlockSparseAttention(TileKernel):
    name = "block_sparse_attention"
    arguments = ("q", "k", "v", "block_indices", "block_size", "scale")

    def decline(self, call: Call) -> str | None:
        batches, queries, heads, _ = call.tensors["q"].shape
        _, keys, kv_heads, _ = call.tensors["k"].shape
        if max(queries, keys) > MAX_LENGTH // 2:
            return f"it takes up to {MAX_LENGTH // 2} rows, not {max(queries, keys)}"
        if batches * queries * kv_heads * ceil_div(heads // kv_heads, _HEADS) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} pairs of a token and a key head"
        return super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        return [{"block_n": 32}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        q, k, v, indices = (call.tensors[name] for name in self.arguments[:4])
        program = self.target_of(call.device).load(
            block_sparse_attention,
            dtype=dtype_name(q.dtype),
            index_dtype=dtype_name(indices.dtype),
            dim=q.shape[3],
            v_dim=v.shape[3],
            **config,
        )
        scale = call.options["scale"]
        scale = q.shape[3] ** -0.5 if scale is None else float(scale)
        scale, read_q = positive_scale(scale, reader(q, align=ALIGN))
        adapters = [read_q, reader(k, align=ALIGN), reader(v, align=ALIGN), reader(indices)]
        block_size = min(call.options["block_size"], k.shape[1])
        return adapted(program, adapters, block_size, scale * LOG2_E)
