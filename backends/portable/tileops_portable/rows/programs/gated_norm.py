"""RMSNorm with a gate, before the norm or after it, and its backward.

Memory is the bound, and the schedules are those of `norm.py` and `norm_backward.py`. Tensors are
`[rows, groups, channels]`, and a block keeps to one group, and so to one part of the weight.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops_portable import overlap
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    divide,
    in_vectors,
    opaque,
    strided,
)
from tileops_portable.rows.gated_norm import GatedNorm
from tileops_portable.rows.programs.tiling import alloc_lanes, alloc_rows, is_aligned, wide

_PASSES = {**QUICK_PROVER, "tl.enable_fast_math": True}
Place = Sequence[Expr]
"""A tile's first row, its group, and its first channel in the group."""


def _declare(norm: GatedNorm, *inputs: str, outputs: int) -> list[Buffer]:
    """The weight, the named inputs, and the outputs."""
    shape = T.dynamic("count"), T.dynamic("groups"), norm.width
    return [
        strided("weight", (1, *shape[1:]), norm.weight_dtype),
        *(strided(name, shape, norm.dtype) for name in inputs),
        *(T.Tensor(shape, norm.dtype) for _ in range(outputs)),
    ]


def _assume_aligned(norm: GatedNorm, *tensors: Buffer) -> None:
    if is_aligned(norm.width, norm.dtype):
        assume_aligned(*tensors)


@T.macro
def _load(tensor: Buffer, place: Place, tile: Buffer, row_step: int = 1) -> None:
    for i, j in T.Parallel(*tile.shape):
        tile[i, j] = tensor[(place[0] + i) * row_step, place[1], place[2] + j]


@T.macro
def _store(tile: Buffer, tensor: Buffer, place: Place) -> None:
    for i, j in T.Parallel(*tile.shape):
        tensor[place[0] + i, place[1], place[2] + j] = tile[i, j]


@T.macro
def _split(block: Expr, groups: Expr) -> tuple[Expr, Expr]:
    """Neighbouring blocks take neighbouring groups."""
    turn = divide(block, groups)
    group = opaque(block - turn * groups)
    T.assume(T.And(turn >= 0, T.And(group >= 0, group < groups)))
    return turn, group


def _sigmoid(gate: Expr) -> Expr:
    return 1 / (1 + T.exp2(wide(gate) * -LOG2_E))


def _opening(gate: Expr, silu: Expr) -> Expr:
    return _sigmoid(gate) * T.Select(silu != 0, wide(gate), T.float32(1))


def _slope(gate: Expr, silu: Expr) -> Expr:
    closed = 1 - _sigmoid(gate)
    return _sigmoid(gate) * T.Select(silu != 0, 1 + wide(gate) * closed, closed)


def gated_norm(norm: GatedNorm, overlaps: bool) -> Any:
    Weight, X, Gate, Out = _declare(norm, "x", "gate", outputs=1)
    tile, chunks, gate_first = norm.tile, norm.chunks, norm.gate_first
    rows, chunk = tile.shape

    @T.macro
    def load(x: Buffer, gate: Buffer, place: Place, silu: Expr, tiles: Sequence[Buffer]) -> None:
        """Fills the last tile with the gated values."""
        _load(x, place, tiles[0])
        _load(gate, place, tiles[1])
        for i, j in T.Parallel(rows, chunk):
            tiles[2][i, j] = wide(tiles[0][i, j]) * _opening(tiles[1][i, j], silu)

    @T.prim_func
    def program(x: X, gate: Gate, weight: Weight, out: Out, eps: T.float32, silu: T.int32) -> None:
        T.annotate_pass_configs(_PASSES)
        with T.Kernel(T.ceildiv(x.shape[0], rows) * x.shape[1], threads=tile.threads) as block:
            T.annotate_min_blocks_per_sm(1024 // tile.threads)
            overlap.pass_through(overlaps)
            _assume_aligned(norm, x, gate, weight)
            turn, group = _split(block, x.shape[1])
            values, gates = alloc_rows(tile, norm.dtype), alloc_rows(tile, norm.dtype)
            gated, factors = alloc_rows(tile, "float32"), alloc_rows(tile, norm.weight_dtype)
            squares, scale = alloc_lanes(tile), T.alloc_fragment((rows,), "float32")

            T.clear(squares)
            for c in T.serial(chunks):
                load(x, gate, (turn * rows, group, c * chunk), silu, (values, gates, gated))
                for i, lane in T.Parallel(rows, tile.lanes):
                    for k in T.unroll(tile.held):
                        value = wide((gated if gate_first else values)[i, tile.column(lane, k)])
                        squares[i, lane] += value * value
            T.reduce_sum(squares, scale, dim=1)
            for i in T.Parallel(rows):
                scale[i] = T.rsqrt(scale[i] * (1 / norm.width) + eps)

            for c in T.serial(chunks):
                place = T.meta_var((turn * rows, group, c * chunk))
                if chunks > 1:
                    load(x, gate, place, silu, (values, gates, gated))
                _load(weight, place, factors, 0)
                for i, j in T.Parallel(rows, chunk):
                    values[i, j] = gated[i, j] * scale[i] * wide(factors[i, j])
                _store(values, out, place)

    return program


def gated_norm_backward(norm: GatedNorm, resident: int) -> Any:
    Weight, Grad, X, Gate, DX, DGate = _declare(norm, "grad", "x", "gate", outputs=2)
    Shares = strided("shares", (None, None, norm.width), "float32")
    tile, chunks, gate_first = norm.tile, norm.chunks, norm.gate_first
    rows, chunk = tile.shape

    def load(tensors: Sequence[Buffer], place: Place, tiles: Sequence[Buffer]) -> None:
        for tensor, target, row_step in zip(tensors, tiles, (1, 1, 1, 0), strict=True):
            _load(tensor, place, target, row_step)

    def sides(tiles: Sequence[Buffer], i: Expr, j: Expr, silu: Expr) -> tuple[Expr, Expr]:
        """What the norm takes, and the gradient of what it gives."""
        grad, value = wide(tiles[0][i, j]), wide(tiles[1][i, j])
        opening = _opening(tiles[2][i, j], silu)
        return (value * opening, grad) if gate_first else (value, grad * opening)

    @T.prim_func
    def program(
        grad: Grad,
        x: X,
        gate: Gate,
        weight: Weight,
        dx: DX,
        dgate: DGate,
        shares: Shares,
        eps: T.float32,
        silu: T.int32,
        blocks: T.int32,
    ) -> None:
        T.annotate_pass_configs(_PASSES)
        with T.Kernel(blocks * x.shape[1], threads=tile.threads) as block:
            T.annotate_min_blocks_per_sm(resident)
            _assume_aligned(norm, grad, x, gate, weight, shares)
            own, group = _split(block, x.shape[1])
            grads, values = alloc_rows(tile, norm.dtype), alloc_rows(tile, norm.dtype)
            gates, factors = alloc_rows(tile, norm.dtype), alloc_rows(tile, norm.weight_dtype)
            share, squares, dots = alloc_rows(tile, "float32"), alloc_lanes(tile), alloc_lanes(tile)
            scale = T.alloc_fragment((rows,), "float32")
            pull = T.alloc_fragment((rows,), "float32")
            tensors, tiles = (grad, x, gate, weight), (grads, values, gates, factors)

            T.clear(share)
            for step in T.serial(divide(T.ceildiv(x.shape[0], rows) - own + blocks - 1, blocks)):
                row = opaque(step * blocks + own) * rows
                T.assume(row >= 0)
                T.clear(squares)
                T.clear(dots)
                for c in T.serial(chunks):
                    load(tensors, (row, group, c * chunk), tiles)
                    for i, lane in T.Parallel(rows, tile.lanes):
                        for k in T.unroll(tile.held):
                            inner, outer = sides(tiles, i, tile.column(lane, k), silu)
                            squares[i, lane] += inner * inner
                            dots[i, lane] += inner * outer * wide(factors[i, tile.column(lane, k)])
                T.reduce_sum(squares, scale, dim=1)
                T.reduce_sum(dots, pull, dim=1)
                for i in T.Parallel(rows):
                    # A row past the end is all zeros, and would add NaN when eps is 0.
                    found = T.rsqrt(scale[i] * (1 / norm.width) + eps)
                    scale[i] = T.if_then_else(row + i < x.shape[0], found, T.float32(0))
                    pull[i] = pull[i] * scale[i] * (1 / norm.width)

                for c in T.serial(chunks):
                    if chunks > 1:  # Registers hold only one chunk of the share.
                        load(tensors, (row, group, c * chunk), tiles)
                        T.clear(share)
                        if step > 0:
                            _load(shares, (own * rows, group, c * chunk), share)
                    for i, j in T.Parallel(rows, chunk):
                        inner, outer = sides(tiles, i, j, silu)
                        normed, factor = inner * scale[i], wide(factors[i, j])
                        share[i, j] += outer * normed
                        through = scale[i] * (outer * factor - normed * pull[i])
                        if gate_first:
                            felt = through * wide(values[i, j])
                            values[i, j] = through * _opening(gates[i, j], silu)
                        else:
                            felt = wide(grads[i, j]) * factor * normed
                            values[i, j] = through
                        gates[i, j] = felt * _slope(gates[i, j], silu)
                    _store(values, dx, (row, group, c * chunk))
                    _store(gates, dgate, (row, group, c * chunk))
                    if chunks > 1:
                        _store(share, shares, (own * rows, group, c * chunk))
            if chunks == 1:
                _store(share, shares, (own * rows, group, 0))

    return program


def add_up_shares(dtype: str) -> Any:
    """Always in the same order, so the bits repeat."""
    Shares = strided("shares", (None, in_vectors("vectors", 8)), "float32")
    Total = T.Tensor((T.dynamic("size"),), dtype)
    rows, columns = 256, 16

    @T.prim_func
    def program(shares: Shares, total: Total) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(T.ceildiv(total.shape[0], columns), threads=256) as block:
            assume_aligned(shares)
            loaded = T.alloc_fragment((rows, columns), "float32")
            sums = T.alloc_fragment((rows, columns), "float32")
            found = T.alloc_fragment((columns,), "float32")
            T.clear(sums)
            for step in T.serial(T.ceildiv(shares.shape[0], rows)):
                for i, j in T.Parallel(rows, columns):
                    loaded[i, j] = shares[step * rows + i, block * columns + j]
                for i, j in T.Parallel(rows, columns):
                    sums[i, j] += loaded[i, j]
            T.reduce_sum(sums, found, dim=0)
            for j in T.Parallel(columns):
                total[block * columns + j] = found[j]

    return program
