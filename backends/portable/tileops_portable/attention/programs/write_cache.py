"""Scatter rows into a paged cache. A thread moves one vector, so one program serves every row."""

from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require, within
from tileops_portable.authoring import RowTile
from tileops_portable.language import (
    Buffer,
    assume_aligned,
    in_vectors,
    optional,
    quotient,
    strided,
)
from tileops_portable.rows.programs.places import locate
from tileops_portable.rows.programs.tiling import alloc_rows

_LARGEST_CODE = 448.0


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


def write_cache(dtype: str, cache_dtype: str, slot_dtype: str, vector: int, scaled: bool) -> Any:
    """A cache of another dtype than the values' is FP8."""
    pages, page, tokens, heads = (T.dynamic(name) for name in ("pages", "page", "tokens", "heads"))
    width = in_vectors("vectors", vector)
    Cache = strided("cache", (pages, page, heads, width), cache_dtype)
    Scale = optional(T.dynamic("scales"), "float32" if scaled else None)
    Values, Slots = (
        strided("values", (tokens, heads, width), dtype),
        T.Tensor((tokens,), slot_dtype),
    )
    tile = RowTile(1, 1, vector)
    rows = tile.shape[0]

    @T.prim_func
    def program(cache: Cache, values: Values, slots: Slots, scale: Scale, blocks: T.int32) -> None:
        with T.Kernel(blocks, threads=tile.threads) as block:
            if vector > 1:
                assume_aligned(cache, values)
            moved = alloc_rows(tile, dtype)
            page_id = T.alloc_fragment((rows,), "int32")
            row = T.alloc_fragment((rows,), "int32")
            token, head, part = locate(block, rows, heads, width // vector)
            for i, j in T.Parallel(rows, vector):
                moved[i, j] = values[token[i], head[i], part[i] * vector + j]
            for i in T.Parallel(rows):
                slot = slots[token[i]]
                # A skipped row goes just past the cache's end, where the write is dropped.
                kept = token[i] < tokens and slot >= 0 and slot < pages * page
                row[i] = T.if_then_else(kept, T.cast(slot, "int32"), pages * page)
                page_id[i] = quotient(row[i], page)
                row[i] = row[i] - page_id[i] * page
            stored = (
                moved
                if cache_dtype == dtype
                else _quantised(moved, tile, scale if scaled else None, head)
            )
            for i, j in T.Parallel(rows, vector):
                cache[page_id[i], row[i], head[i], part[i] * vector + j] = stored[i, j]
            for i in T.Parallel(rows):
                if head[i] + part[i] == 0:
                    require(within(slots[token[i]], -1, pages * page - 1), "write_cache_", "slots")

    return program
