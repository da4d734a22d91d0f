"""The lightning indexer for any GPU. Prefill is bound by the tensor cores, and decode by memory.

Keys are the rows of the product, and the heads of a few tokens its columns, so the sum over heads
stays within a few threads. Paged tokens have keys of their own, and so a block each.

The next block of keys waits in registers while this one is multiplied, and the pages of the one
after are looked up meanwhile. On their way to shared memory, FP8 values widen to float16, which
holds them exactly. Chunks are short, so the hardware's own scheduler evens out ragged lengths.
"""

import math
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require
from tileops_portable.attention.variant import tile_width
from tileops_portable.authoring import VECTOR_BYTES
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    clamped,
    copy_layout,
    opaque,
    quotient,
    warp_size,
)
from tileops_portable.latent.index_scores import ScoresVariant
from tileops_portable.latent.programs.index_shares import (
    Share,
    assert_bounds,
    find_share,
    scores_signature,
    twice_relu,
    unwanted,
)

_PASS_CONFIGS = {"tl.disable_shared_memory_reuse": True}


@dataclass(frozen=True)
class _Keys:
    """One block of keys on its way from the pool. A thread looks up one key's place."""

    k: Buffer
    k_scale: Buffer | None
    block_table: Buffer | None
    token: Expr
    page: Buffer
    row: Buffer
    places: Buffer
    values: Buffer
    scales: Buffer
    strays: Buffer
    """Counts the wanted keys whose page is outside the pool."""


def _in_vectors(values: Buffer, shared: Buffer) -> Buffer:
    """Few threads to a key, so that each works out few addresses, but enough to fill the banks."""
    width, vector = int(values.shape[1]), VECTOR_BYTES // values.dtype.bytes
    step = math.gcd(width, 128 // shared.dtype.bytes)
    lanes = step // vector
    at_once = T.get_thread_extent() // lanes
    return T.Fragment(
        values.shape,
        forward_thread_fn=lambda i, d: i % at_once * lanes + d % step // vector,
        forward_index_fn=lambda i, d: (i // at_once * width + d) // step * vector + d % vector,
    )


@T.macro
def _look_up(keys: _Keys, key: Expr) -> None:
    if keys.block_table is not None:
        for i in T.Parallel(keys.page.shape[0]):
            keys.row[i] = quotient(key + i, keys.k.shape[1])
            keys.page[i] = keys.block_table[keys.token, keys.row[i]]
            keys.row[i] = key + i - keys.row[i] * keys.k.shape[1]


@T.macro
def _share_places(keys: _Keys, key: Expr, wanted: tuple[Expr, Expr]) -> None:
    if keys.block_table is not None:
        pages = keys.k.shape[0]
        for i in T.Parallel(keys.page.shape[0]):
            # A bad page reads the first. Its keys are either unwanted, or an error.
            good = T.And(keys.page[i] >= 0, keys.page[i] < T.cast(pages, keys.page.dtype))
            keys.places[i, 0] = T.if_then_else(good, T.cast(keys.page[i], "int32"), 0)
            keys.places[i, 1] = keys.row[i]
            read = T.And(key + i >= wanted[0], key + i < wanted[1])
            keys.strays[i] += T.cast(T.And(read, T.Not(good)), "int32")


def _place(keys: _Keys, key: Expr, i: Expr) -> tuple[Expr, Expr]:
    return (0, key + i) if keys.block_table is None else (keys.places[i, 0], keys.places[i, 1])


@T.macro
def _assume_in_page(keys: _Keys, page: Expr, row: Expr) -> None:
    """Checking each load again would take a fifth of the loop's instructions. AMD's chips keep
    the checks: without them, their compiler moves the waiting keys from registers to memory."""
    if keys.block_table is not None and warp_size() == 32:
        T.assume(T.And(page >= 0, page < keys.k.shape[0]))
        T.assume(T.And(row >= 0, row < keys.k.shape[1]))


@T.macro
def _fetch(keys: _Keys, key: Expr) -> None:
    for i, d in T.Parallel(*keys.values.shape):
        page, row = _place(keys, key, i)
        _assume_in_page(keys, page, row)
        keys.values[i, d] = keys.k[page, row, d]
    if keys.k_scale is not None:
        for i in T.Parallel(keys.scales.shape[0]):
            page, row = _place(keys, key, i)
            _assume_in_page(keys, page, row)
            keys.scales[i] = keys.k_scale[page, row]


@T.macro
def _exclude(scores: Buffer, share: Share, tile_tokens: int, block_n: int) -> None:
    for low, high in unwanted(share, block_n):
        for block in T.serial(T.ceildiv(high - low, block_n)):
            for t, i in T.Parallel(tile_tokens, block_n):
                scores[share.token + t, low + block * block_n + i] = -T.infinity("float32")


def index_scores(
    variant: ScoresVariant, tile_tokens: int, block_n: int, threads: int, wgmma: bool
) -> Any:
    """With `wgmma`, Hopper's tensor cores read the tiles from shared memory, FP8 ones too."""
    Q, K, Weights, Start, End, KScale, Table, Scores = scores_signature(variant)
    heads, width = variant.heads, tile_width(variant.dim)
    dtype = "float16" if variant.dtype == "float8_e4m3fn" and not wgmma else variant.dtype
    passes = {**_PASS_CONFIGS, "tl.disable_wgmma": not wgmma}
    page_dtype = variant.block_table or "int32"
    policy = T.GemmWarpPolicy.FullRow if tile_tokens == 1 else T.GemmWarpPolicy.Square

    @T.prim_func
    def program(
        q: Q,
        k: K,
        weights: Weights,
        start: Start,
        end: End,
        k_scale: KScale,
        block_table: Table,
        scores: Scores,
        chunk: T.int32,
        items: T.int32,
    ) -> None:
        T.annotate_pass_configs(passes)
        with T.Kernel(items, threads=threads) as item:
            assume_aligned(q, k)
            q_shared = T.alloc_shared((tile_tokens * heads, width), dtype)
            k_shared = T.alloc_shared((block_n, width), dtype)
            scales_shared = T.alloc_shared((block_n,), "float32")
            bounds = T.alloc_shared((tile_tokens, 2), "int32")
            places = T.alloc_shared((block_n, 2), "int32")
            page = T.alloc_fragment((block_n,), page_dtype)
            row = T.alloc_fragment((block_n,), "int32")
            strays = T.alloc_fragment((block_n,), "int32")
            values = T.alloc_fragment((block_n, width), variant.dtype)
            scales = T.alloc_fragment((block_n,), "float32")
            halves = T.alloc_fragment((tile_tokens * heads,), "float32")
            products = T.alloc_fragment((block_n, tile_tokens * heads), "float32")
            terms = T.alloc_fragment((block_n, tile_tokens, heads), "float32")
            totals = T.alloc_fragment((block_n, tile_tokens), "float32")
            T.annotate_layout({values: _in_vectors(values, k_shared)})

            share = find_share(item, (start, end, scores), tile_tokens, block_n, chunk)
            token = share.token
            side = (
                k_scale if variant.scaled else None,
                None if variant.block_table is None else block_table,
            )
            keys = _Keys(k, *side, token, page, row, places, values, scales, strays)
            if variant.block_table is not None:
                T.clear(strays)
            T.assume(token >= 0)
            _exclude(scores, share, tile_tokens, block_n)
            if share.blocks > 0:
                _look_up(keys, share.first_key)
                for n, d in T.Parallel(*q_shared.shape, loop_layout=copy_layout(q_shared.shape)):
                    q_shared[n, d] = q[token + n // heads, n % heads, d]
                for n in T.Parallel(tile_tokens * heads):
                    halves[n] = weights[token + n // heads, n % heads] * 0.5
                for t in T.Parallel(tile_tokens):
                    bounds[t, 0] = clamped(start, token + t, scores.shape[1])
                    bounds[t, 1] = clamped(end, token + t, scores.shape[1])
                _share_places(keys, share.first_key, share.wanted)
                if k.shape[0] > 0:
                    _fetch(keys, share.first_key)
                _look_up(keys, share.first_key + block_n)

            for block in T.serial(share.blocks):
                key = opaque(share.first_key + block * block_n)
                T.assume(key >= 0)
                T.copy(values, k_shared)
                if variant.scaled:
                    T.copy(scales, scales_shared)
                _share_places(keys, key + block_n, share.wanted)
                if wgmma:
                    T.fence_proxy_async()
                T.sync_threads()
                if T.And(block + 1 < share.blocks, k.shape[0] > 0):
                    _fetch(keys, key + block_n)
                    _look_up(keys, key + 2 * block_n)

                T.gemm(
                    k_shared, q_shared, products, transpose_B=True, policy=policy, clear_accum=True
                )
                for i, t, h in T.Parallel(block_n, tile_tokens, heads):
                    n = t * heads + h
                    terms[i, t, h] = twice_relu(products[i, n]) * halves[n]
                T.reduce_sum(terms, totals, dim=2)
                for i, t in T.Parallel(block_n, tile_tokens):
                    inside = T.And(key + i >= bounds[t, 0], key + i < bounds[t, 1])
                    score = totals[i, t] * scales_shared[i] if variant.scaled else totals[i, t]
                    scores[token + t, key + i] = T.if_then_else(
                        inside, score, -T.infinity("float32")
                    )
                T.sync_threads()

            if share.low == 0:
                assert_bounds(start, end, scores.shape[1], token, tile_tokens)
            if variant.block_table is not None:
                for i in T.Parallel(block_n):
                    require(strays[i] == 0, "index_scores", "block_table")

    return program
