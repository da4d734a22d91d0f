"""RMSNorm, with or without a residual, and LayerNorm.

Memory is the bound, so a row waits in registers between its one read and its write; a row too wide
for them is read twice. LayerNorm takes its moments about the mean of the row's first chunk, which
is near enough to the whole row's that the variance does not cancel.
"""

from typing import Any

import tilelang.language as T

from tileops_portable import overlap
from tileops_portable.language import Buffer, Expr, assume_aligned, optional, strided, window
from tileops_portable.rows.norm import Norm
from tileops_portable.rows.programs.tiling import alloc_lanes, alloc_rows, is_aligned, wide


def norm_matrix(norm: Norm, name: str, count: Expr, used: bool = True) -> Buffer:
    return strided(name, (count, norm.width), norm.dtype) if used else optional(1, None)


def assume_rows_aligned(norm: Norm, *tensors: Buffer) -> None:
    if is_aligned(norm.width, norm.dtype):
        assume_aligned(*tensors)


def deviation(norm: Norm, value: Expr, centre: Expr, column: Expr) -> Expr:
    """`value - centre`, and 0 past the row's end."""
    if not norm.centred:
        return wide(value)
    if norm.width % norm.tile.shape[1] == 0:
        return wide(value) - centre
    return T.if_then_else(column < norm.width, wide(value) - centre, T.float32(0))


@T.macro
def find_centre(values: Buffer, centre: Buffer, norm: Norm) -> None:
    """The mean of each row's first chunk."""
    tile = norm.tile
    sums = alloc_lanes(tile)
    T.clear(sums)
    for i, lane in T.Parallel(*sums.shape):
        for k in T.unroll(tile.held):
            sums[i, lane] += wide(values[i, tile.column(lane, k)])
    T.reduce_sum(sums, centre, dim=1)
    for i in T.Parallel(tile.shape[0]):
        centre[i] = centre[i] / min(norm.width, tile.shape[1])


@T.macro
def spread(vector: Buffer, start: Expr, values: Buffer) -> None:
    """Give each row of a tile the same part of a vector."""
    for i, j in T.Parallel(*values.shape):
        values[i, j] = vector[start + j]


def row_norm(norm: Norm, overlaps: bool) -> Any:
    count = T.dynamic("count")
    dtype, weight_dtype, bias_dtype, width, tile, centred, adds = norm
    X, Out = norm_matrix(norm, "x", count), norm_matrix(norm, "out", count)
    Residual, Total = (
        norm_matrix(norm, "residual", count, adds),
        norm_matrix(norm, "total", count, adds),
    )
    Weight, Bias = optional(width, weight_dtype), optional(width, bias_dtype)
    weighted, biased = weight_dtype is not None, bias_dtype is not None
    factor_dtype, shift_dtype = weight_dtype or dtype, bias_dtype or dtype
    (rows, chunk), chunks = tile.shape, norm.chunks

    @T.macro
    def load(x: Buffer, residual: Buffer, values: Buffer, row: Expr, c: Expr) -> None:
        T.copy(window(x, 0, row, c * chunk, tile.shape), values)
        if adds:
            addends = alloc_rows(tile, dtype)
            T.copy(window(residual, 0, row, c * chunk, tile.shape), addends)
            for i, j in T.Parallel(rows, chunk):
                values[i, j] = wide(values[i, j]) + wide(addends[i, j])

    @T.prim_func
    def program(
        x: X,
        weight: Weight,
        bias: Bias,
        residual: Residual,
        out: Out,
        total: Total,
        eps: T.float32,
        offset: T.float32,
    ) -> None:
        with T.Kernel(T.ceildiv(count, rows), threads=tile.threads) as block:
            # Caps the registers: with fewer rows in flight, the loads leave gaps.
            T.annotate_min_blocks_per_sm(1024 // tile.threads)
            overlap.pass_through(overlaps)
            assume_rows_aligned(norm, x, out)
            if adds:
                assume_rows_aligned(norm, residual, total)
            values = alloc_rows(tile, dtype)
            factors, shifts = alloc_rows(tile, factor_dtype), alloc_rows(tile, shift_dtype)
            sums, squares = alloc_lanes(tile), alloc_lanes(tile)
            centre = T.alloc_fragment((rows,), "float32")
            drift = T.alloc_fragment((rows,), "float32")
            scale = T.alloc_fragment((rows,), "float32")

            T.clear(sums)
            T.clear(squares)
            for c in T.serial(chunks):
                load(x, residual, values, block * rows, c)
                if adds:
                    T.copy(values, window(total, 0, block * rows, c * chunk, tile.shape))
                if centred:
                    if c == 0:
                        find_centre(values, centre, norm)
                for i, lane in T.Parallel(rows, tile.lanes):
                    for k in T.unroll(tile.held):
                        value = deviation(
                            norm,
                            values[i, tile.column(lane, k)],
                            centre[i],
                            c * chunk + tile.column(lane, k),
                        )
                        squares[i, lane] += value * value
                        if centred and chunks > 1:
                            sums[i, lane] += value
            T.reduce_sum(squares, scale, dim=1)
            if centred and chunks > 1:
                T.reduce_sum(sums, drift, dim=1)
                for i in T.Parallel(rows):
                    scale[i] = T.abs(scale[i] - drift[i] * drift[i] / width)
                    centre[i] += drift[i] / width
            for i in T.Parallel(rows):
                scale[i] = T.rsqrt(scale[i] / width + eps)

            for c in T.serial(chunks):
                if chunks > 1:
                    load(x, residual, values, block * rows, c)
                if weighted:
                    spread(weight, c * chunk, factors)
                if biased:
                    spread(bias, c * chunk, shifts)
                for i, j in T.Parallel(rows, chunk):
                    normed = deviation(norm, values[i, j], centre[i], 0) * scale[i]
                    scaled = normed * (wide(factors[i, j]) + offset) if weighted else normed
                    values[i, j] = scaled + wide(shifts[i, j]) if biased else scaled
                T.copy(values, window(out, 0, block * rows, c * chunk, tile.shape))

    return program
