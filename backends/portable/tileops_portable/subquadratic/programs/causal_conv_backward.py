"""The gradients of `causal_conv.py`, on the same runs of tokens.

It slides a second window, of the sums' gradients, and so finishes the gradient of
the token that has just left the first. Its walk goes on past a sequence's end by the length of the
state: it starts with the old state's gradient, and ends by taking in the new state's.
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
from tileops_portable.rows.programs.tiling import wide
from tileops_portable.subquadratic.causal_conv import Filter
from tileops_portable.subquadratic.programs.conv_runs import (
    PASSES,
    Run,
    alloc_tiles,
    alloc_weights,
    clear_tile,
    count_steps,
    for_each,
    load_filter,
    load_row,
    locate_run,
    matrix_type,
    move_tile,
    place_tap,
    prefetch_ahead,
    recall_window,
    row_of,
    row_types,
    store_row,
    weighted_sum,
)


def causal_conv1d_backward(conv: Filter) -> Any:
    Grad, GradState, X, State, DX, DState = row_types(
        conv, ("grad", "grad_state", "x", "state"), ("dx", "dstate")
    )
    Weight, Bias = matrix_type("weight", conv.weight_dtype), matrix_type("bias", conv.weight_dtype)
    WeightShares, BiasShares = (matrix_type(f"{n}_shares", "float32") for n in ("weight", "bias"))
    Edges = optional(T.dynamic("edges"), conv.index_dtype)
    width, depth, (_, chunk) = conv.width, conv.depth, conv.tile.shape

    @T.macro
    def pull_back(
        taps: Sequence[Buffer], window: Sequence[Buffer], grads: Buffer, acts: Expr, pull: Buffer
    ) -> None:
        for i, j in T.Parallel(1, chunk):
            total = weighted_sum(taps[:width], window, i, j, taps[width][i, j])
            slope = T.Select(acts != 0, activations.slope(total, "silu"), T.float32(1))
            pull[i, j] = wide(grads[i, j]) * slope

    @T.macro
    def add_product(share: Buffer, pull: Buffer, values: Buffer | None) -> None:
        for i, j in T.Parallel(1, chunk):
            share[i, j] += pull[i, j] if values is None else pull[i, j] * wide(values[i, j])

    @T.macro
    def finish(
        tensors: Sequence[Buffer], run: Run, tiles: Sequence[Any], sizes: Sequence[Expr]
    ) -> None:
        """Take in the token at `at`, and write the gradient of the one `reach` before it."""
        at, end, reach = sizes
        taps, window, pulls, shares, result = (T.meta_var(tiles[n]) for n in range(5))
        if T.And(at >= run.first, at < end):
            for_each(lambda s, v: add_product(s, pulls[0], v), shares, (*window[:width], None))
            if at < run.length:
                T.clear(result)
            else:
                load_row(tensors[0], run.sequence, at - run.length, run.column, result)
            for i, j in T.Parallel(1, chunk):
                result[i, j] = weighted_sum(taps[:width], pulls, i, j, wide(result[i, j]))
            if at < reach:
                store_row(result, tensors[2], run.sequence, at, run.column)
            else:
                store_row(result, tensors[1], run.batch, run.start + at - reach, run.column)

    def slide(
        tensors: Sequence[Buffer], run: Run, tiles: Sequence[Any], sizes: Sequence[Expr]
    ) -> None:
        (taps, rows, grads, pulls, shares), (at, end, dilation, activates) = tiles, sizes
        for n in range(depth):
            place = row_of(run, at + n * dilation)
            load_row(tensors[0], run.batch, place, run.column, rows[width - 1 + n])
            load_row(tensors[1], run.batch, place, run.column, grads[n])
        for n in range(depth):
            pull_back(taps, rows[n:], grads[n], activates, pulls[width - 1 + n])
            held = taps, rows[n:], pulls[n : n + width][::-1], shares, grads[n]
            finish(tensors[2:], run, held, (at + n * dilation, end, (width - 1) * dilation))
        for_each(move_tile, rows[depth:], rows)
        for_each(move_tile, pulls[depth:], pulls)

    @T.prim_func
    def program(
        grad: Grad,
        grad_state: GradState,
        x: X,
        weight: Weight,
        bias: Bias,
        state: State,
        cu_seqlens: Edges,
        dx: DX,
        dstate: DState,
        weight_shares: WeightShares,
        bias_shares: BiasShares,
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
            assume_aligned(grad, grad_state, x, weight, bias, state, weight_shares, bias_shares)
            reach = (width - 1) * dilation
            sizes = T.meta_var((dilation, run, parts, reach))
            own = locate_run(conv, block, x, cu_seqlens, sizes, "causal_conv1d_backward")
            rows = T.meta_var(alloc_tiles(conv, width - 1 + depth, conv.dtype))
            grads = T.meta_var(alloc_tiles(conv, depth, conv.dtype))
            pulls = T.meta_var(alloc_tiles(conv, width - 1 + depth, "float32"))
            shares = T.meta_var(alloc_tiles(conv, width + 1, "float32"))
            taps = T.meta_var(load_filter(conv, weight, bias, biased, own.column))
            for_each(clear_tile, (*pulls[: width - 1], *shares))
            begin = opaque(T.Select(own.first < dilation, own.first, own.first - reach))
            end = opaque(T.min(own.first + run * dilation, own.length + reach))
            recall_window(conv, x, state, resumes, own, begin, dilation, rows)
            for step in T.serial(count_steps(begin, end, dilation, run + width, depth)):
                at = opaque(begin + step * depth * dilation)
                prefetch_ahead(conv, x, own, at + ahead * dilation, dilation, end)
                prefetch_ahead(conv, grad, own, at + ahead * dilation, dilation, end)
                tiles = T.meta_var((taps, rows, grads, pulls, shares))
                slide((x, grad, grad_state, dx, dstate), own, tiles, (at, end, dilation, activates))

            mixed = alloc_weights(conv, "float32")
            for_each(lambda w: place_tap(shares[w], width, w, mixed), range(width))
            for i, j in T.Parallel(1, chunk * width):
                weight_shares[own.number, own.column * width + j] = mixed[i, j]
            for i, j in T.Parallel(1, chunk):
                bias_shares[own.number, own.column + j] = shares[width][i, j]

    return program
