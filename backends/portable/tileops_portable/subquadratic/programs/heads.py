"""Normalise queries or keys and give each value head its own, and the backward of that.

Memory is the bound. A block takes a few tokens of one head, with a vector in each thread.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.variant import ALIGN
from tileops_portable.authoring import RowTile
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    divide,
    opaque,
    optional,
)
from tileops_portable.rows.programs.tiling import alloc_rows, wide
from tileops_portable.subquadratic.programs.tiles import Place, sequence_types, split
from tileops_portable.subquadratic.recurrences import EPSILON


def _count_blocks(x: Buffer, tile: RowTile) -> Expr:
    return x.shape[0] * T.ceildiv(x.shape[1], tile.shape[0]) * x.shape[2]


def _locate(item: Expr, x: Buffer, tile: RowTile) -> Place:
    rest, head = split(item, x.shape[2])
    batch, part = split(rest, T.ceildiv(x.shape[1], tile.shape[0]))
    return batch, part * tile.shape[0], head, 0


@T.macro
def _add(tensor: Buffer, place: Place, head: Expr, tile: RowTile, sums: Buffer) -> None:
    loaded = alloc_rows(tile, tensor.dtype)
    for i, d in T.Parallel(*tile.shape):
        loaded[i, d] = tensor[place[0], place[1] + i, head, d]
    for i, d in T.Parallel(*tile.shape):
        sums[i, d] += wide(loaded[i, d])


@T.macro
def _store(values: Buffer, tile: RowTile, tensor: Buffer, place: Place, head: Expr) -> None:
    rounded = alloc_rows(tile, tensor.dtype)
    T.copy(values, rounded)
    for i, d in T.Parallel(*tile.shape):
        tensor[place[0], place[1] + i, head, d] = rounded[i, d]


@T.macro
def _dots(a: Buffer, b: Buffer, tile: RowTile) -> Buffer:
    terms, sums = alloc_rows(tile, "float32"), T.alloc_fragment((tile.shape[0],), "float32")
    for i, d in T.Parallel(*tile.shape):
        terms[i, d] = a[i, d] * b[i, d]
    T.reduce_sum(terms, sums, dim=1)
    return sums


@T.macro
def _normalize(values: Buffer, tile: RowTile) -> Buffer:
    """In place. It gives each row's factor."""
    factors = _dots(values, values, tile)
    for i in T.Parallel(tile.shape[0]):
        factors[i] = T.rsqrt(factors[i] + EPSILON)
    for i, d in T.Parallel(*tile.shape):
        values[i, d] *= factors[i]
    return factors


def spread_heads(dtype: str, lanes: int, normalize: bool) -> Any:
    (X,), (Out,) = sequence_types(dtype, "x", ""), sequence_types(dtype, "out", "")
    tile = RowTile(lanes, 1, ALIGN)

    @T.prim_func
    def program(x: X, out: Out) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(_count_blocks(x, tile), threads=tile.threads) as item:
            assume_aligned(x, out)
            values = alloc_rows(tile, "float32")
            place, group = _locate(item, x, tile), divide(out.shape[2], x.shape[2])
            T.clear(values)
            _add(x, place, place[2], tile, values)
            if normalize:
                _normalize(values, tile)
            for member in T.serial(group):
                _store(values, tile, out, place, opaque(place[2] * group + member))

    return program


def fold_heads(dtype: str, lanes: int, normalize: bool) -> Any:
    (X, Out), (Grad,) = sequence_types(dtype, "x out", ""), sequence_types(dtype, "grad", "")
    X, tile = X if normalize else optional(1, None), RowTile(lanes, 1, ALIGN)

    @T.prim_func
    def program(grad: Grad, x: X, out: Out) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(_count_blocks(out, tile), threads=tile.threads) as item:
            assume_aligned(grad, x, out)
            sums = alloc_rows(tile, "float32")
            place, group = _locate(item, out, tile), divide(grad.shape[2], out.shape[2])
            T.clear(sums)
            for member in T.serial(group):
                _add(grad, place, opaque(place[2] * group + member), tile, sums)
            if normalize:
                units = alloc_rows(tile, "float32")
                T.clear(units)
                _add(x, place, place[2], tile, units)
                factors = _normalize(units, tile)
                along = _dots(units, sums, tile)
                for i, d in T.Parallel(*tile.shape):
                    sums[i, d] = factors[i] * (sums[i, d] - units[i, d] * along[i])
            _store(sums, tile, out, place, place[2])

    return program
