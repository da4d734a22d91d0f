"""Scatter rows into a paged cache. A thread moves one vector, so one program serves every row."""

from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require, within
from tileops_portable.authoring import RowTile
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    exchange,
    in_vectors,
    opaque,
    optional,
    quotient,
    strided,
)
from tileops_portable.rows.programs.places import locate
from tileops_portable.rows.programs.tiling import alloc_rows

_LARGEST_CODE = 448.0
_PASS_CONFIGS = {
    **QUICK_PROVER,
    # Left to itself, nvcc splits each 16-byte store into four.
    "tl.enable_lower_ldgstg": True,
    "tl.enable_lower_ldgstg_predicated": True,
}


@T.macro
def _quantised(values: Buffer, tile: RowTile, scale: Buffer, head: Buffer) -> Buffer:
    wide, codes = alloc_rows(tile, "float32"), alloc_rows(tile, "float8_e4m3fn")
    for i, j in T.Parallel(*tile.shape):
        divisor = 1.0 if scale is None else scale[T.min(head[i], scale.shape[0] - 1)]
        value = T.cast(values[i, j], "float32") / divisor
        # `T.min` would drop a NaN.
        below = T.if_then_else(value > _LARGEST_CODE, _LARGEST_CODE, value)
        wide[i, j] = T.if_then_else(value < -_LARGEST_CODE, -_LARGEST_CODE, below)
    T.copy(wide, codes)
    return codes


def _require_own_slot(slots: Buffer, token: Expr, other: Expr) -> None:
    """`other` may be any number."""
    distinct = T.And(other != token, within(other, 0, slots.shape[0] - 1))
    shared = T.And(slots[token] >= 0, slots[other] == slots[token])
    live = token < slots.shape[0]
    require(T.Not(T.And(T.And(live, distinct), shared)), "write_cache_", "slots", ", or repeated")


def _require_in_pool(slots: Buffer, token: Expr, capacity: Expr) -> None:
    require(within(slots[token], -1, capacity - 1), "write_cache_", "slots")


@T.macro
def _claim(slots: Buffer, owners: Buffer, block: Expr) -> None:
    threads, capacity = T.meta_var(T.get_thread_extent()), owners.shape[0]
    token = T.alloc_fragment((threads,), "int32")
    for i in T.Parallel(threads):
        token[i] = block * threads + i
        _require_in_pool(slots, token[i], capacity)
        if T.And(token[i] < slots.shape[0], within(slots[token[i]], 0, capacity - 1)):
            slot = T.cast(slots[token[i]], "int32")
            before = exchange(owners[slot], token[i])
            _require_own_slot(slots, token[i], before)


@T.macro
def _scatter(
    tile: RowTile,
    cache: Buffer,
    values: Buffer,
    slots: Buffer,
    scale: Buffer,
    block: Expr,
    checks: bool,
) -> None:
    pages, page, heads, width = cache.shape
    rows, vector = T.meta_var(tile.shape)
    moved = alloc_rows(tile, values.dtype)
    page_id = T.alloc_fragment((rows,), "int32")
    row = T.alloc_fragment((rows,), "int32")
    token, head, part = locate(block, rows, heads, width // vector)
    for i, j in T.Parallel(rows, vector):
        moved[i, j] = values[token[i], head[i], part[i] * vector + j]
    for i in T.Parallel(rows):
        slot = slots[token[i]]
        # A skipped row goes just past the cache's end, where the write is dropped.
        kept = token[i] < slots.shape[0] and slot >= 0 and slot < pages * page
        row[i] = T.if_then_else(kept, T.cast(slot, "int32"), pages * page)
        page_id[i] = quotient(row[i], page)
        row[i] = row[i] - page_id[i] * page
    stored = moved if cache.dtype == values.dtype else _quantised(moved, tile, scale, head)
    for i, j in T.Parallel(rows, vector):
        cache[page_id[i], row[i], head[i], part[i] * vector + j] = stored[i, j]
    if checks:
        for i in T.Parallel(rows):
            if head[i] + part[i] == 0:
                _require_in_pool(slots, token[i], pages * page)
            _require_own_slot(slots, token[i], head[i] * (width // vector) + part[i])


def write_cache(
    dtype: str, cache_dtype: str, slot_dtype: str, vector: int, scaled: bool, claims: bool
) -> Any:
    """A cache of another dtype than the values' is FP8.

    To find a repeated slot, each of a token's threads looks at one other token. Where there are
    too many for that, the first blocks only check: each token `claims` its slot in `owners`, and
    looks at whoever was there. Garbage does no harm, since only two tokens with one slot fail.
    """
    pages, page, tokens, heads = (T.dynamic(name) for name in ("pages", "page", "tokens", "heads"))
    width = in_vectors("vectors", vector)
    Cache = strided("cache", (pages, page, heads, width), cache_dtype)
    Scale = optional(T.dynamic("scales"), "float32" if scaled else None)
    Values, Slots = (
        strided("values", (tokens, heads, width), dtype),
        T.Tensor((tokens,), slot_dtype),
    )
    Owners = optional(T.dynamic("capacity"), "int32" if claims else None)
    tile = RowTile(1, 1, vector)

    @T.prim_func
    def program(
        cache: Cache, values: Values, slots: Slots, scale: Scale, owners: Owners, blocks: T.int32
    ) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        checkers = T.meta_var(T.ceildiv(tokens, tile.threads) if claims else 0)
        with T.Kernel(checkers + blocks, threads=tile.threads) as block:
            if vector > 1:
                assume_aligned(cache, values)
            if block < checkers if claims else False:
                _claim(slots, owners, block)
            else:
                own = opaque(block - checkers)
                _scatter(tile, cache, values, slots, scale if scaled else None, own, not claims)

    return program
