"""Attention for any GPU, on FlashAttention-2's schedule.

The tensor cores are the bound: each loaded key serves `block_m` queries, and no score reaches
memory. A block keeps one head's tile of queries and walks the keys that they see. The next keys
load from the end of `q·k`, and the next values from the end of `p·v`. Each warp owns whole rows,
so the softmax needs no exchange between warps and the weights stay in registers. Tiles with the
most keys start first.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs import transfers
from tileops_portable.attention.programs.bounds import assert_in_range
from tileops_portable.attention.programs.mask import QueryTile, query_tile
from tileops_portable.attention.programs.sequences import QUERIES, Sequences
from tileops_portable.attention.programs.signature import head_tensors, side_tensors
from tileops_portable.attention.programs.softmax import Softmax
from tileops_portable.attention.programs.transfers import KeySource
from tileops_portable.attention.variant import AttentionVariant, tile_width
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque

BY_ROWS = T.GemmWarpPolicy.FullRow


@T.macro
def walk_keys(
    source: KeySource,
    tile: QueryTile,
    q_shared: Buffer,
    block_n: int,
    weigh: Callable[[Buffer, Expr], None],
    softmax: Softmax,
    output: Buffer,
) -> None:
    """Accumulate the unnormalised output of a tile of queries, whose load may be under way.
    `weigh(scores, key)` takes the softmax's step."""
    variant = source.sequences.variant
    rows, v_width = output.shape
    width = tile_width(int(source.k.shape[3]))
    k_shared = T.alloc_shared((block_n, width), variant.dtype)
    v_shared = T.alloc_shared((block_n, v_width), variant.dtype)
    # FP8 codes land in tiles of their own, and are widened from there.
    k_landing = T.alloc_shared(k_shared.shape, source.k.dtype) if "k" in variant.fp8 else None
    v_landing = T.alloc_shared(v_shared.shape, source.v.dtype) if "k" in variant.fp8 else None
    k_to = T.meta_var(k_landing if "k" in variant.fp8 else k_shared)
    v_to = T.meta_var(v_landing if "k" in variant.fp8 else v_shared)
    places = transfers.alloc_page_places(source, block_n)
    scores = T.alloc_fragment((rows, block_n), "float32")
    weights = T.alloc_fragment((rows, block_n), variant.dtype)

    T.assume(tile.first_key >= 0)
    transfers.look_up_pages(source, tile.first_key, places)
    transfers.start_loading_keys(source, source.k, tile.first_key, places, k_to)
    transfers.start_loading_keys(source, source.v, tile.first_key, places, v_to)
    T.clear(output)
    online.reset_softmax(softmax)
    for block in T.serial(tile.blocks):
        key = tile.first_key + block * block_n
        transfers.look_up_pages(source, key + block_n, places)
        transfers.finish_loading(in_flight=1)
        transfers.widen(k_landing, k_shared)
        T.gemm(
            q_shared[:, 0:width],
            k_shared,
            scores,
            transpose_B=True,
            policy=BY_ROWS,
            clear_accum=True,
        )
        T.sync_threads()
        if block + 1 < tile.blocks:
            transfers.start_loading_keys(source, source.k, key + block_n, places, k_to)
        else:
            T.ptx_commit_group()  # Keeps the count of loads in flight.
        weigh(scores, key)
        online.rescale_output(softmax, output)
        T.copy(scores, weights)
        transfers.finish_loading(in_flight=1)
        transfers.widen(v_landing, v_shared)
        if variant.ragged_keys:
            transfers.zero_unused_rows(v_shared, 0, tile.key_end - key)
        T.gemm(weights, v_shared, output, policy=BY_ROWS)
        T.sync_threads()
        if block + 1 < tile.blocks:
            transfers.start_loading_keys(source, source.v, key + block_n, places, v_to)


def flash_attention(
    variant: AttentionVariant, dim: int, v_dim: int, block_m: int, block_n: int, threads: int
) -> Any:
    Q, K, V, Out, Lse = head_tensors(variant, dim, v_dim)
    Sinks, QBounds, KBounds, KVLen, Table = side_tensors(variant)
    width, v_width = tile_width(dim), tile_width(v_dim)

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
        scale_log2: T.float32,
        cap_scale: T.float32,
        behind: T.int32,
        ahead: T.int32,
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        sequences = Sequences(variant, q, k, (q_bounds, k_bounds, kv_len, block_table))
        slots, heads = sequences.slots(QUERIES, block_m), q.shape[2]
        with T.Kernel(slots * heads, threads=threads) as item:
            assume_aligned(q, k, v, out)
            q_shared = T.alloc_shared((block_m, max(width, v_width)), variant.dtype)
            output = T.alloc_fragment((block_m, v_width), "float32")
            softmax = online.alloc_softmax(block_m)

            rank = divide(item, heads)
            head = opaque(item - rank * heads)
            kv_head = divide(head, divide(heads, k.shape[2]))
            span, row = sequences.find(QUERIES, block_m, opaque(slots - 1 - rank))
            tile = query_tile(span, (behind, ahead), row, block_m, block_n, variant.piece)
            corner = (span.batch, row, head)
            T.assume(T.And(kv_head >= 0, kv_head < k.shape[2]))
            if not variant.paged:
                T.assume(T.And(span.batch >= 0, span.batch < k.shape[0]))

            if tile.owned_rows > 0:
                transfers.start_loading(q, corner, q_shared)
                source = KeySource(sequences, span, k, v, kv_head)
                scales = (scale_log2, cap_scale)
                weigh = partial(online.softmax_step, variant, softmax, tile, scales=scales)
                walk_keys(source, tile, q_shared, block_n, weigh, softmax, output)
                online.finish_softmax(variant, softmax, tile, sinks, lse, corner, scale_log2)
                online.rescale_output(softmax, output)
                online.clear_padding(variant, tile, output)
                transfers.store_tile(output, q_shared, out, corner, tile.owned_rows)
            assert_in_range(variant.op, sequences, behind, item, slots * heads)

    return program
