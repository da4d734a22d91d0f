"""A short causal convolution of each channel.

Memory is the bound. A thread keeps a few channels' weights in registers, and slides their window
along a run of one sequence's tokens, so only the rows just before a run are read twice. A run's
tokens lie `dilation` apart, which makes every dilation the same program.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops_portable import activations
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    opaque,
    optional,
)
from tileops_portable.subquadratic.causal_conv import Filter
from tileops_portable.subquadratic.programs.conv_runs import (
    PASSES,
    Run,
    alloc_tiles,
    count_steps,
    for_each,
    load_filter,
    load_row,
    locate_run,
    matrix_type,
    move_tile,
    prefetch_ahead,
    recall_input,
    recall_window,
    row_of,
    row_types,
    store_row,
    weighted_sum,
)


def causal_conv1d(conv: Filter) -> Any:
    X, State, Out, Last = row_types(conv, ("x", "state"), ("out", "last"))
    Weight, Bias = matrix_type("weight", conv.weight_dtype), matrix_type("bias", conv.weight_dtype)
    Edges = optional(T.dynamic("edges"), conv.index_dtype)
    width, depth, (_, chunk) = conv.width, conv.depth, conv.tile.shape

    @T.macro
    def convolve(
        taps: Sequence[Buffer], window: Sequence[Buffer], activates: Expr, result: Buffer
    ) -> None:
        for i, j in T.Parallel(1, chunk):
            total = weighted_sum(taps[:width], window, i, j, taps[width][i, j])
            result[i, j] = T.Select(activates != 0, activations.activate(total, "silu"), total)

    def slide(
        x: Buffer, out: Buffer, run: Run, tiles: Sequence[Any], sizes: Sequence[Expr]
    ) -> None:
        (taps, rows, (result,)), (at, dilation, activates) = tiles, sizes
        places = [row_of(run, at + n * dilation) for n in range(depth)]
        for place, tile in zip(places, rows[width - 1 :], strict=True):
            load_row(x, run.batch, place, run.column, tile)
        for n, place in enumerate(places):
            convolve(taps, rows[n:], activates, result)
            store_row(result, out, run.batch, place, run.column)
        for_each(move_tile, rows[depth:], rows)

    def keep(x: Buffer, state: Buffer, last: Buffer, run: Run, tile: Buffer, *sizes: Expr) -> None:
        resumes, dilation = sizes
        for n in range(width - 1):
            row = run.first + n * dilation
            recall_input(x, state, resumes, run, run.length - last.shape[1] + row, tile)
            store_row(tile, last, run.sequence, row, run.column)

    @T.prim_func
    def program(
        x: X,
        weight: Weight,
        bias: Bias,
        state: State,
        cu_seqlens: Edges,
        out: Out,
        last: Last,
        biased: T.int32,
        resumes: T.int32,
        activates: T.int32,
        dilation: T.int32,
        run: T.int32,
        ahead: T.int32,
        parts: T.int32,
        runs: T.int32,
    ) -> None:
        T.annotate_pass_configs(PASSES)
        with T.Kernel(runs * T.ceildiv(x.shape[2], chunk), threads=conv.tile.threads) as block:
            T.annotate_min_blocks_per_sm(conv.resident)
            assume_aligned(x, weight, bias, state)
            sizes = T.meta_var((dilation, run, parts, 0))
            own = locate_run(conv, block, x, cu_seqlens, sizes, "causal_conv1d")
            rows = T.meta_var(alloc_tiles(conv, width - 1 + depth, conv.dtype))
            spare = T.meta_var(alloc_tiles(conv, 1, conv.dtype))
            taps = T.meta_var(load_filter(conv, weight, bias, biased, own.column))
            recall_window(conv, x, state, resumes, own, own.first, dilation, rows)
            for step in T.serial(count_steps(own.first, own.length, dilation, run, depth)):
                at = opaque(own.first + step * depth * dilation)
                prefetch_ahead(
                    conv, x, own, at + ahead * dilation, dilation, own.first + run * dilation
                )
                slide(x, out, own, (taps, rows, spare), (at, dilation, activates))
            if own.first < dilation:
                keep(x, state, last, own, spare[0], resumes, dilation)

    return program
