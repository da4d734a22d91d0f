"""Pack latent rows into FP8. Memory is the bound, so a row waits in registers for its scales.

The packed rows reach the program three times, in the dtype of each of their sections.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.authoring import RowTile
from tileops_portable.language import assume_aligned, strided
from tileops_portable.latent.attention import CODES, ROTARY, SCALED_CHANNELS, SCALES
from tileops_portable.rows.programs.tiling import alloc_rows

_LARGEST_CODE = 448.0
_LEAST_PEAK = 1e-4
_VECTOR = 8
_BYTES = CODES + 4 * SCALES + 2 * ROTARY


def pack_mla_cache(dtype: str) -> Any:
    count = T.dynamic("count")
    KV = strided("kv", (count, CODES + ROTARY), dtype)
    Codes = strided("codes", (count, _BYTES), "float8_e4m3fn")
    Scales = strided("scales", (count, _BYTES // 4), "float32")
    Rotary = strided("rotary", (count, _BYTES // 2), "bfloat16")
    tile = RowTile(ROTARY // _VECTOR, SCALED_CHANNELS // ROTARY, _VECTOR)
    rows = tile.shape[0]

    @T.prim_func
    def program(kv: KV, codes: Codes, scales: Scales, rotary: Rotary) -> None:
        # A block takes one group of its rows, and the first group's block takes the rest too.
        with T.Kernel(T.ceildiv(count, rows) * SCALES, threads=tile.threads) as item:
            assume_aligned(kv, codes, rotary)
            values = alloc_rows(tile, "float32")
            sizes = alloc_rows(tile, "int32")
            peak = T.alloc_fragment((rows,), "int32")
            scale = T.alloc_fragment((rows,), "float32")
            row, group = item // SCALES * rows, item % SCALES
            column = group * SCALED_CHANNELS

            # Magnitudes compare as their bits do. A float maximum would drop a NaN.
            for i, d in T.Parallel(rows, SCALED_CHANNELS):
                values[i, d] = kv[row + i, column + d]
            for i, d in T.Parallel(rows, SCALED_CHANNELS):
                sizes[i, d] = T.reinterpret(values[i, d], "int32") & 0x7FFFFFFF
            T.reduce_max(sizes, peak, dim=1)
            for i in T.Parallel(rows):
                largest = T.reinterpret(peak[i], "float32")
                scale[i] = T.if_then_else(largest < _LEAST_PEAK, _LEAST_PEAK, largest)
                scale[i] /= _LARGEST_CODE
            for i, d in T.Parallel(rows, SCALED_CHANNELS):
                codes[row + i, column + d] = values[i, d] / scale[i]
            for i in T.Parallel(rows):
                scales[row + i, CODES // 4 + group] = scale[i]
            if group == 0:
                for i, d in T.Parallel(rows, ROTARY):
                    rotary[row + i, _BYTES // 2 - ROTARY + d] = T.cast(
                        kv[row + i, CODES + d], "float32"
                    )

    return program
