"""The norms' backward, in one pass over `x` and the gradient.

With `n` the normalised row, `r` its scale and `g = grad * weight`: `dx = r * (g - n * mean(g * n))`
less, for LayerNorm, `r * mean(g)`. `dweight` sums `grad * n` over all rows, and `dbias` sums
`grad`. A fixed number of blocks take the rows in turn, each keeping its own share of those sums
and asking L2 for its next row. A second launch adds the shares up in order, so the bits repeat.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops_portable.authoring import ceil_div
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    divide,
    opaque,
    optional,
    strided,
    window,
)
from tileops_portable.rows.norm import Norm
from tileops_portable.rows.programs.norm import (
    assume_rows_aligned,
    deviation,
    find_centre,
    norm_matrix,
    spread,
)
from tileops_portable.rows.programs.tiling import alloc_lanes, alloc_rows, prefetch, wide


@T.macro
def _add_up_shares(shares: Buffer, dweight: Buffer, dbias: Buffer, norm: Norm) -> None:
    """The weight's shares lie to the left of the bias's."""
    rows, columns = 128, 32
    stretch = norm.chunks * norm.tile.shape[1]
    blocks = ceil_div(norm.width, columns)
    weighted, biased = norm.weight_dtype is not None, norm.bias_dtype is not None
    with T.Kernel(blocks, weighted + biased, threads=256) as (block, kind):
        assume_aligned(shares)
        loaded = T.alloc_fragment((rows, columns), "float32")
        sums = T.alloc_fragment((rows, columns), "float32")
        total = T.alloc_fragment((columns,), "float32")
        T.clear(sums)
        for step in T.serial(T.ceildiv(shares.shape[0], rows)):
            for i, j in T.Parallel(rows, columns):
                loaded[i, j] = shares[step * rows + i, kind * stretch + block * columns + j]
            for i, j in T.Parallel(rows, columns):
                sums[i, j] += loaded[i, j]
        T.reduce_sum(sums, total, dim=0)
        if weighted:
            if kind == 0:
                T.copy(total, dweight[block * columns : (block + 1) * columns])
        if biased:
            if kind == int(weighted):
                T.copy(total, dbias[block * columns : (block + 1) * columns])


def row_norm_backward(norm: Norm, resident: int) -> Any:
    count = T.dynamic("count")
    dtype, weight_dtype, bias_dtype, width, tile, centred, adds = norm
    Grad, X, DX = (norm_matrix(norm, name, count) for name in ("grad", "x", "dx"))
    Bypass = norm_matrix(norm, "bypass", count, adds)
    Weight, DWeight = optional(width, weight_dtype), optional(width, weight_dtype)
    DBias = optional(width, bias_dtype)
    (rows, chunk), chunks = tile.shape, norm.chunks
    weighted, biased = weight_dtype is not None, bias_dtype is not None
    factor_dtype, summed, stretch = weight_dtype or dtype, weighted + biased, chunks * chunk
    Shares = strided("shares", (None, summed * stretch), "float32") if summed else optional(1, None)

    def scaled(tiles: Sequence[Buffer], i: Expr, j: Expr, offset: Expr) -> Expr:
        grad = wide(tiles[1][i, j])
        return grad * (wide(tiles[2][i, j]) + offset) if weighted else grad

    @T.macro
    def load(sources: Sequence[Buffer], tiles: Sequence[Buffer], row: Expr, column: Expr) -> None:
        T.copy(window(sources[0], 0, row, column, tile.shape), tiles[0])
        T.copy(window(sources[1], 0, row, column, tile.shape), tiles[1])
        if weighted:
            spread(sources[2], column, tiles[2])

    def exchange(shares: Buffer, held: Sequence[Buffer], block: Expr, c: Expr, save: bool) -> None:
        """Move a chunk of the block's shares between its registers and memory."""
        used = [share for share, kept in zip(held, (weighted, biased), strict=True) if kept]
        for n, share in enumerate(used):
            place = window(shares, 0, block * rows, n * stretch + c * chunk, tile.shape)
            T.evaluate(T.copy(share, place) if save else T.copy(place, share))

    @T.prim_func
    def program(
        grad: Grad,
        bypass: Bypass,
        x: X,
        weight: Weight,
        dx: DX,
        dweight: DWeight,
        dbias: DBias,
        shares: Shares,
        eps: T.float32,
        offset: T.float32,
        blocks: T.int32,
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(blocks, threads=tile.threads) as block:
            T.annotate_min_blocks_per_sm(resident)
            assume_rows_aligned(norm, grad, x, dx)
            if adds:
                assume_rows_aligned(norm, bypass)
            if summed > 0:
                assume_aligned(shares)
            values, grads = alloc_rows(tile, dtype), alloc_rows(tile, dtype)
            factors, passing = alloc_rows(tile, factor_dtype), alloc_rows(tile, dtype)
            weight_share, bias_share = alloc_rows(tile, "float32"), alloc_rows(tile, "float32")
            sums, squares = alloc_lanes(tile), alloc_lanes(tile)
            dots, grad_sums = alloc_lanes(tile), alloc_lanes(tile)
            centre = T.alloc_fragment((rows,), "float32")
            drift = T.alloc_fragment((rows,), "float32")
            scale = T.alloc_fragment((rows,), "float32")
            pull = T.alloc_fragment((rows,), "float32")
            lift = T.alloc_fragment((rows,), "float32")
            sources, tiles = (x, grad, weight), (values, grads, factors)
            held = weight_share, bias_share

            T.clear(weight_share)
            T.clear(bias_share)
            for step in T.serial(divide(T.ceildiv(count, rows) - block + blocks - 1, blocks)):
                row = opaque(step * blocks + block) * rows
                T.assume(row >= 0)
                T.clear(sums)
                T.clear(squares)
                T.clear(dots)
                T.clear(grad_sums)
                for c in T.serial(chunks):
                    load(sources, tiles, row, c * chunk)
                    if chunks == 1:
                        prefetch(x, row + blocks * rows, 0, tile)
                        prefetch(grad, row + blocks * rows, 0, tile)
                        if adds:
                            prefetch(bypass, row, 0, tile)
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
                            upstream = scaled(tiles, i, tile.column(lane, k), offset)
                            squares[i, lane] += value * value
                            dots[i, lane] += value * upstream
                            if centred:
                                grad_sums[i, lane] += upstream
                            if centred and chunks > 1:
                                sums[i, lane] += value
                T.reduce_sum(squares, scale, dim=1)
                T.reduce_sum(dots, pull, dim=1)
                if centred:
                    T.reduce_sum(grad_sums, lift, dim=1)
                    for i in T.Parallel(rows):
                        lift[i] = lift[i] * (1 / width)
                if centred and chunks > 1:
                    T.reduce_sum(sums, drift, dim=1)
                    for i in T.Parallel(rows):
                        scale[i] = T.abs(scale[i] - drift[i] * drift[i] / width)
                        pull[i] -= drift[i] * lift[i]
                        centre[i] += drift[i] / width
                for i in T.Parallel(rows):
                    # A row past the end is all zeros, and would add NaN when eps is 0.
                    found = T.rsqrt(scale[i] * (1 / width) + eps)
                    scale[i] = T.if_then_else(row + i < count, found, T.float32(0))
                    pull[i] = pull[i] * scale[i] * (1 / width)

                for c in T.serial(chunks):
                    if chunks > 1:  # Registers hold only one chunk of the shares.
                        load(sources, tiles, row, c * chunk)
                        T.clear(weight_share)
                        T.clear(bias_share)
                        if summed > 0:
                            if step > 0:
                                exchange(shares, held, block, c, False)
                    if adds:
                        T.copy(window(bypass, 0, row, c * chunk, tile.shape), passing)
                    for i, j in T.Parallel(rows, chunk):
                        normed = deviation(norm, values[i, j], centre[i], 0) * scale[i]
                        weight_share[i, j] += wide(grads[i, j]) * normed
                        bias_share[i, j] += wide(grads[i, j])
                        along = scaled(tiles, i, j, offset) - normed * pull[i]
                        through = scale[i] * (along - lift[i] if centred else along)
                        values[i, j] = through + wide(passing[i, j]) if adds else through
                    T.copy(values, window(dx, 0, row, c * chunk, tile.shape))
                    if chunks > 1:
                        exchange(shares, held, block, c, True)
            if chunks == 1:
                exchange(shares, held, block, 0, True)
        if summed > 0:
            _add_up_shares(shares, dweight, dbias, norm)

    return program
