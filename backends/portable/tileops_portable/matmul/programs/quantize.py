"""Quantise to FP8 with a scale for each block.

Memory is the bound, so a tile waits in registers for its scales. If blocks are one row high, each
row of the tile belongs to another; otherwise the tile lies within one. A block that is larger than
the tile is walked twice, the second time backwards, while its end is still in L2.
"""

from functools import partial
from typing import Any

import tilelang.language as T
import torch

from tileops_portable.authoring import (
    RowTile,
)
from tileops_portable.language import (
    QUICK_PROVER,
    Expr,
    assume_aligned,
    divide,
    in_vectors,
    opaque,
    strided,
    window,
)
from tileops_portable.rows.programs.tiling import alloc_rows, layout_of

_LARGEST_CODE = 448.0
_LEAST_PEAK = 1e-4
_LARGEST_FLOAT = torch.finfo(torch.float32).max
_SIZE, _EXPONENT, _MANTISSA = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF


def magnitude(value: Expr) -> Expr:
    """Magnitudes compare as their bits do. A float maximum would drop a NaN."""
    return T.reinterpret(T.cast(value, "float32"), "int32") & _SIZE


def scale_of(peak: Expr) -> Expr:
    """For a block whose largest `magnitude` is `peak`."""
    largest = T.reinterpret(peak, "float32")
    return T.if_then_else(largest < _LEAST_PEAK, _LEAST_PEAK, largest) / _LARGEST_CODE


def _next_power_of_two(scale: Expr) -> Expr:
    bits = magnitude(scale)
    rounded = (T.min(bits, _EXPONENT) + _MANTISSA) & _EXPONENT
    return T.reinterpret(T.max(rounded, bits), "float32")  # The maximum keeps a NaN.


def _fused_quotient(value: Expr, scale: Expr, inverse: Expr) -> Expr:
    """`value / scale` to the same bits, by one Newton step from the rounded `1 / scale`.

    A division for each element would make arithmetic the bound.
    """
    fma = partial(T.call_pure_extern, "float32", "__builtin_fmaf")
    estimate = value * inverse
    # In this order a zero keeps its sign, and with this limit an infinite scale gives 0.
    excess = fma(estimate, T.min(scale, _LARGEST_FLOAT), -value)
    return fma(-excess, inverse, estimate)


def quantize_fp8(
    dtype: str, vector: int, tile: RowTile, tall: bool, streamed: bool, masked: bool, fused: bool
) -> Any:
    """The width is a run-time multiple of `vector`. Blocks may be `tall`er than a row, `streamed`
    through the tile, and `masked` where a tile reaches into their neighbours. The target
    may have a `fused` multiply-add."""
    batch = T.dynamic("batch") if tall else 1  # Single rows need no batch.
    count, width = T.dynamic("count"), in_vectors("vectors", vector)
    down, across = T.dynamic("down"), T.dynamic("across")
    X = strided("x", (batch, count, width), dtype)
    Codes = strided("codes", (batch, count, width), "float8_e4m3fn")
    Scales = strided("scales", (batch, down, across), "float32")
    (rows, chunk), lanes = tile.shape, tile.lanes
    bands = down if tall else T.ceildiv(count, rows)

    def column(lane: Expr, k: Expr) -> Expr:
        return (k // tile.vector * lanes + lane) * tile.vector + k % tile.vector

    @T.macro
    def corner(step: Expr, chunks: Expr, row: Expr, first: Expr) -> tuple[Expr, ...]:
        """Where a step's tile starts in a block, and in the matrix if that block starts at `row`
        and at vector `first`."""
        level = divide(step, chunks) if tall else 0
        left = (step - level * chunks) * (chunk // vector)
        tile_row, tile_first = opaque(row + level * rows), opaque(first + left)
        T.assume(tile_row >= 0)
        T.assume(tile_first >= 0)
        return level * rows, left * vector, tile_row, tile_first * vector

    def scaled(value: Expr, scale: Expr, inverse: Expr) -> Expr:
        return _fused_quotient(value, scale, inverse) if fused else value / scale

    def inside(i: Expr, j: Expr, height: Expr, length: Expr) -> Expr:
        return T.And(i < height, j < length * vector) if tall else j < length * vector

    @T.prim_func
    def program(
        x: X, codes: Codes, scales: Scales, height: T.int32, length: T.int32, pow2: T.int32
    ) -> None:
        """A block is `height` rows of `length` vectors."""
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(batch * bands * across, threads=tile.threads) as item:
            if vector > 1:
                T.annotate_min_blocks_per_sm(1024 // tile.threads)
                assume_aligned(x)
                T.assume(codes.strides[0] % vector == 0)
                T.assume(codes.strides[1] % vector == 0)
            values = alloc_rows(tile, dtype)
            quotients = alloc_rows(tile, "float32")
            results = alloc_rows(tile, "float8_e4m3fn")
            lane_peak = T.alloc_fragment((rows, lanes), "int32")
            T.annotate_layout({lane_peak: layout_of(RowTile(lanes, 1, 1))})
            peak = T.alloc_fragment((rows,), "int32")
            whole = T.alloc_fragment((1,), "int32")
            scale = T.alloc_fragment((rows,), "float32")
            inverse = T.alloc_fragment((rows,), "float32")

            stripe = divide(item, across)
            matrix = divide(stripe, bands) if tall else 0
            band, group = opaque(stripe - matrix * bands), opaque(item - stripe * across)
            if tall:
                T.assume(matrix >= 0)
            chunks = T.ceildiv(length * vector, chunk) if streamed else 1
            steps = chunks * T.ceildiv(height, rows) if tall else chunks
            origin = (band * (height if tall else rows), group * length)

            T.clear(lane_peak)
            for step in T.serial(steps):
                top, left, row, first = corner(step, chunks, *origin)
                T.copy(window(x, matrix, row, first, tile.shape), values)
                if masked:
                    for i, j in T.Parallel(rows, chunk):
                        own = inside(top + i, left + j, height, length)
                        values[i, j] = T.if_then_else(own, values[i, j], T.cast(0, dtype))
                for i, lane in T.Parallel(rows, lanes):
                    for k in T.unroll(chunk // lanes):
                        size = magnitude(values[i, column(lane, k)])
                        lane_peak[i, lane] = T.max(lane_peak[i, lane], size)
            T.reduce_max(lane_peak, peak, dim=1)
            if tall:
                T.reduce_max(peak, whole, dim=0)
            for i in T.Parallel(rows):
                scale[i] = scale_of(whole[0] if tall else peak[i])
                scale[i] = T.if_then_else(pow2 != 0, _next_power_of_two(scale[i]), scale[i])
                inverse[i] = 1 / scale[i]
            for i in T.Parallel(rows):
                if not tall:
                    scales[matrix, band * rows + i, group] = scale[i]
                elif i == 0:
                    scales[matrix, band, group] = scale[i]

            for back in T.serial(steps):
                top, left, row, first = corner(steps - 1 - back, chunks, *origin)
                if streamed:
                    if back > 0:
                        T.copy(window(x, matrix, row, first, tile.shape), values)
                for i, j in T.Parallel(rows, chunk):
                    quotients[i, j] = scaled(T.cast(values[i, j], "float32"), scale[i], inverse[i])
                T.copy(quotients, results)  # On its own, so that it converts pairs.
                if masked:
                    for i, j in T.Parallel(rows, chunk):
                        if inside(top + i, left + j, height, length):
                            codes[matrix, row + i, first + j] = results[i, j]
                else:
                    T.copy(results, window(codes, matrix, row, first, tile.shape))

    return program
