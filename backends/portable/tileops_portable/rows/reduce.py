"""Sums and extremes along one dimension, and the backward of the extremes.

Memory is the bound. The tensor is a batch of matrices, reduced along their rows or down their
columns in place: a block walks a strip of tiles, and combines its threads' results at the end. If
there are too few strips to fill the device, several blocks take a strip's tiles in turn, and a
second launch reduces their float32 results, so the bits repeat.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tilelang.language as T

from tileops.backend import Call, Config, Launcher, TensorMeta
from tileops_portable.language import (
    VECTOR_BYTES,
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
from tileops_portable.operands import adapted, reader, with_scratch
from tileops_portable.rows.row_template import RowOperator
from tileops_portable.rows.tiling import RowKernel, RowTile, TallTile, alloc_rows, wide
from tileops_portable.target import MAX_EXTENT, TileKernel, ceil_div, dtype_name

_BLOCKS_PER_PROCESSOR = 4
_LEAST_TILES_IN_A_SHARE = 2


class Fold(NamedTuple):
    tile: RowTile | TallTile
    axis: int
    """The one that is reduced: 0 runs down the columns."""
    extreme: bool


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


def _matrices(call: Call) -> tuple[TensorMeta, int]:
    """`x` as a batch of matrices, and their axis to reduce."""
    x = call.tensors["x"]
    shape = x.shape or (1,)
    dim = call.options["dim"] % len(shape)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    if inner == 1:
        return x._replace(shape=(1, outer, shape[dim])), 1
    return x._replace(shape=(outer, shape[dim], inner)), 0


class Reduce(TileKernel):
    name = "strip_reduce"
    arguments = ("x", "kind", "dim", "keepdim")
    dtypes = RowKernel.dtypes

    def decline(self, call: Call) -> str | None:
        results = math.prod(call.outputs["out"].shape)
        if results > MAX_EXTENT:
            return f"it gives up to {MAX_EXTENT} results, not {results}"
        return super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        x, axis = _matrices(call)
        if axis:
            return [RowTile.fitting(x, 4, 256)._asdict()]
        return [TallTile(8, 4, VECTOR_BYTES // x.dtype.itemsize, 256)._asdict()]

    def launcher(self, call: Call, config: Config) -> Launcher:
        (x, axis), kind = _matrices(call), call.options["kind"]
        target, tile = self.target_of(call.device), (RowTile if axis else TallTile)(**config)
        length, vector = x.shape[1 + axis], 1 if x.shape[-1] % tile.vector else tile.vector
        strips = x.shape[0] * ceil_div(x.shape[2 - axis], tile.shape[1 - axis])
        shares = min(
            target.processors * _BLOCKS_PER_PROCESSOR // strips,
            length // (tile.shape[axis] * _LEAST_TILES_IN_A_SHARE),
        )
        program = target.load(
            reduce_program,
            dtype=dtype_name(x.dtype),
            vector=vector,
            fold=Fold(tile, axis, kind in ("max", "min")),
            shared=shares > 1,
        )

        def results(count: int) -> tuple[int, ...]:
            return (*x.shape[: 1 + axis], count, *x.shape[2 + axis :])

        adapters = (
            reader(call.tensors["x"], x.shape, vector),
            reader(call.outputs["out"], results(1)),
        )
        sign = -1.0 if kind == "min" else 1.0
        program = with_scratch(program, 2, results(shares) if shares > 1 else None, call.device)
        return adapted(program, adapters, sign, 1 / length if kind == "mean" else sign)


class ReduceBackward(RowOperator):
    name = "row_reduce_backward"
    arguments = ("x", "grad", "out", "dim")
    per_row = 2

    @staticmethod
    def term(*values: Expr) -> Expr:
        x, _, out = values
        return T.if_then_else(x == out, T.float32(1), T.float32(0))

    @staticmethod
    def result(total: Expr, *values: Expr) -> Expr:
        return values[1] / total * ReduceBackward.term(*values)
