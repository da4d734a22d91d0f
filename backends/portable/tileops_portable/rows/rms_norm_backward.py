"""RMSNorm's backward, in one pass over `x` and the gradient.

With `r = 1 / rms(x)` and `g = grad * weight`: `dx = r * (g - x * r² * mean(g * x))`, and `dweight`
sums `grad * x * r` over all rows. A fixed number of blocks take the rows in turn, each keeping
its own share of that sum. A second launch adds the shares up in order, so the bits repeat.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops.backend import Call, Config, Launcher
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    divide,
    opaque,
    optional,
    strided,
    window,
)
from tileops_portable.operands import adapted, omit, reader, with_scratch
from tileops_portable.rows.tiling import (
    RowKernel,
    RowTile,
    alloc_rows,
    as_rows,
    is_aligned,
    row_count,
)
from tileops_portable.target import ceil_div, dtype_name, optional_dtype

_THREADS_PER_PROCESSOR = 1024


@T.macro
def add_up_shares(shares: Buffer, dweight: Buffer) -> None:
    rows, columns = 32, 32
    with T.Kernel(T.ceildiv(dweight.shape[0], columns), threads=256) as block:
        assume_aligned(shares)
        sums = T.alloc_fragment((rows, columns), "float32")
        total = T.alloc_fragment((columns,), "float32")
        T.clear(sums)
        for step in T.serial(T.ceildiv(shares.shape[0], rows)):
            for i, j in T.Parallel(rows, columns):
                sums[i, j] += shares[step * rows + i, block * columns + j]
        T.reduce_sum(sums, total, dim=0)
        T.copy(total, dweight[block * columns : (block + 1) * columns])


def rms_norm_backward(dtype: str, weight_dtype: str | None, width: int, tile: RowTile) -> Any:
    count = T.dynamic("count")
    Grad, X, DX = (strided(name, (count, width), dtype) for name in ("grad", "x", "dx"))
    Weight, DWeight = optional(width, weight_dtype), optional(width, weight_dtype)
    rows, chunk = tile.shape
    chunks = ceil_div(width, chunk)
    weighted, factor_dtype = weight_dtype is not None, weight_dtype or dtype
    Shares = strided("shares", (None, chunks * chunk), "float32") if weighted else optional(1, None)

    @T.macro
    def load(sources: Sequence[Buffer], tiles: Sequence[Buffer], row: Expr, column: Expr) -> None:
        T.copy(window(sources[0], 0, row, column, tile.shape), tiles[0])
        T.copy(window(sources[1], 0, row, column, tile.shape), tiles[1])
        if weighted:
            for i, j in T.Parallel(rows, chunk):
                tiles[2][i, j] = sources[2][column + j]

    @T.prim_func
    def program(
        grad: Grad,
        x: X,
        weight: Weight,
        dx: DX,
        dweight: DWeight,
        shares: Shares,
        eps: T.float32,
        offset: T.float32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=tile.threads) as block:
            if is_aligned(width, dtype):
                assume_aligned(grad, x, dx)
            if weighted:
                assume_aligned(shares)
            values, grads = alloc_rows(tile, dtype), alloc_rows(tile, dtype)
            factors = alloc_rows(tile, factor_dtype)
            squares, dots = alloc_rows(tile, "float32"), alloc_rows(tile, "float32")
            share = alloc_rows(tile, "float32")
            inverse_rms = T.alloc_fragment((rows,), "float32")
            pull = T.alloc_fragment((rows,), "float32")

            sources, tiles = (x, grad, weight), (values, grads, factors)

            T.clear(share)
            for step in T.serial(divide(T.ceildiv(count, rows) - block + blocks - 1, blocks)):
                row = opaque(step * blocks + block) * rows
                T.clear(squares)
                T.clear(dots)
                for c in T.serial(chunks):
                    load(sources, tiles, row, c * chunk)
                    for i, j in T.Parallel(rows, chunk):
                        value = T.cast(values[i, j], "float32")
                        factor = T.cast(factors[i, j], "float32") + offset if weighted else 1.0
                        squares[i, j] += value * value
                        dots[i, j] += value * T.cast(grads[i, j], "float32") * factor
                T.reduce_sum(squares, inverse_rms, dim=1)
                T.reduce_sum(dots, pull, dim=1)
                for i in T.Parallel(rows):
                    # A row past the end is all zeros, and would add NaN when eps is 0.
                    found = T.rsqrt(inverse_rms[i] / width + eps)
                    inverse_rms[i] = T.if_then_else(row + i < count, found, T.float32(0))
                    pull[i] = pull[i] * inverse_rms[i] / width

                for c in T.serial(chunks):
                    if chunks > 1:
                        load(sources, tiles, row, c * chunk)
                        T.clear(share)
                    if chunks > 1 and weighted:  # Registers hold only one chunk of the share.
                        if step > 0:
                            T.copy(window(shares, 0, block * rows, c * chunk, tile.shape), share)
                    for i, j in T.Parallel(rows, chunk):
                        normed = T.cast(values[i, j], "float32") * inverse_rms[i]
                        upstream = T.cast(grads[i, j], "float32")
                        factor = T.cast(factors[i, j], "float32") + offset if weighted else 1.0
                        share[i, j] += upstream * normed
                        values[i, j] = inverse_rms[i] * (upstream * factor - normed * pull[i])
                    T.copy(values, window(dx, 0, row, c * chunk, tile.shape))
                    if chunks > 1 and weighted:
                        T.copy(share, window(shares, 0, block * rows, c * chunk, tile.shape))
            if chunks == 1 and weighted:
                T.copy(share, window(shares, 0, block * rows, 0, tile.shape))
        if weighted:
            add_up_shares(shares, dweight)

    return program


class RMSNormBackward(RowKernel):
    name = "row_rms_norm_backward"
    arguments = ("grad", "x", "weight", "eps", "weight_offset")

    def configs(self, call: Call) -> Sequence[Config]:
        return [RowTile.fitting(call.tensors["x"], 2, 512)._asdict()]

    def launcher(self, call: Call, config: Config) -> Launcher:
        x, weight, tile = call.tensors["x"], call.tensors.get("weight"), RowTile(**config)
        target = self.target_of(call.device)
        program = target.load(
            rms_norm_backward,
            dtype=dtype_name(x.dtype),
            weight_dtype=optional_dtype(call, "weight"),
            width=x.shape[-1],
            tile=tile,
        )
        rows, chunk = tile.shape
        resident = target.processors * _THREADS_PER_PROCESSOR // tile.threads
        blocks = min(ceil_div(row_count(x), rows), resident)
        shares = (blocks * rows, ceil_div(x.shape[-1], chunk) * chunk) if weight else None
        adapters = (
            as_rows(call.tensors["grad"]),
            as_rows(x),
            reader(weight),
            as_rows(call.outputs["dx"]),
            None if weight else omit,
        )
        eps, offset = call.options["eps"], call.options["weight_offset"]
        program = with_scratch(program, len(adapters), shares, call.device)
        return adapted(program, adapters, float(eps), float(offset), blocks)
