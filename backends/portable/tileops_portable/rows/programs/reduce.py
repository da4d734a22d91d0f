"""Sums and extremes along one dimension, and the backward of the extremes.

Memory is the bound. The tensor is a batch of matrices, reduced along their rows or down their
columns in place: a block walks a strip of tiles, and combines its threads' results at the end. If
there are too few strips to fill the device, several blocks take a strip's tiles in turn, and a
second launch reduces their float32 results, so the bits repeat.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.authoring import (
    RowTile,
    TallTile,
)
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    divide,
    in_vectors,
    opaque,
    optional,
    strided,
    window,
)
from tileops_portable.rows.programs.tiling import alloc_rows, wide
from tileops_portable.rows.reduce import Fold


def _larger(kept: Expr, value: Expr) -> Expr:
    """A maximum that keeps NaN, as the hardware's does not."""
    larger = T.if_then_else(value > kept, value, kept)
    return T.if_then_else(value <= T.infinity("float32"), larger, value)


@T.macro
def _fold(source: Buffer, target: Buffer, fold: Fold, sign: Expr, scale: Expr) -> None:
    """`scale` times the sum or the maximum of `sign * source`. `target` has one entry along the
    axis for each block that shares a strip."""
    tile, axis, extreme = fold
    step, breadth = tile.shape[axis], tile.shape[1 - axis]
    length, shares = source.shape[1 + axis], target.shape[1 + axis]
    strips = T.ceildiv(source.shape[2 - axis], breadth)
    with T.Kernel(source.shape[0] * shares * strips, threads=tile.threads) as block:
        T.annotate_min_blocks_per_sm(1024 // tile.threads)
        values, kept = alloc_rows(tile, source.dtype), alloc_rows(tile, "float32")
        found = T.alloc_fragment((breadth,), "float32")
        magnitude = T.alloc_fragment((breadth,), "float32")
        outer = divide(block, strips)
        batch = divide(outer, shares)
        first = opaque(block - outer * strips) * breadth
        share = opaque(outer - batch * shares)
        T.assume(batch >= 0)
        T.assume(first >= 0)

        T.fill(kept, -T.infinity("float32") if extreme else T.float32(0))
        for turn in T.serial(divide(T.ceildiv(length, step) - share + shares - 1, shares)):
            start = opaque(turn * shares + share) * step
            T.assume(start >= 0)
            row, column = (first, start) if axis else (start, first)
            T.copy(window(source, batch, row, column, tile.shape), values)
            if extreme:
                if start + step > length:
                    for i, j in T.Parallel(*tile.shape):
                        if start + (j if axis else i) >= length:
                            values[i, j] = -sign * T.infinity("float32")
            for i, j in T.Parallel(*tile.shape):
                if extreme:
                    kept[i, j] = _larger(kept[i, j], sign * wide(values[i, j]))
                else:
                    kept[i, j] += wide(values[i, j])

        if extreme:
            T.reduce_max(kept, found, dim=axis)
            for i, j in T.Parallel(*tile.shape):
                kept[i, j] = T.abs(kept[i, j])
            T.reduce_sum(kept, magnitude, dim=axis)  # NaN just where an element is.
            for n in T.Parallel(breadth):
                found[n] = T.if_then_else(magnitude[n] >= 0, found[n], magnitude[n])
        else:
            T.reduce_sum(kept, found, dim=axis)
        for n in T.Parallel(breadth):
            if axis:
                target[batch, first + n, share] = found[n] * scale
            else:
                target[batch, share, first + n] = found[n] * scale


def reduce_program(dtype: str, vector: int, fold: Fold, shared: bool) -> Any:
    X = strided("x", (None, None, in_vectors("vectors", vector)), dtype)
    Out = strided("out", (None, None, None), dtype)
    Shares = strided("shares", (None, None, None), "float32") if shared else optional(1, None)
    last = fold._replace(tile=RowTile(256, 4, 1) if fold.axis else TallTile(32, 4, 1, 256))

    @T.prim_func
    def program(x: X, out: Out, shares: Shares, sign: T.float32, scale: T.float32) -> None:
        if vector > 1:
            assume_aligned(x)
        if shared:
            _fold(x, shares, fold, sign, sign)
            _fold(shares, out, last, sign, scale)
        else:
            _fold(x, out, fold, sign, scale)

    return program
