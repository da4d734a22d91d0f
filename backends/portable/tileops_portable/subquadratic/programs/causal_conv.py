"""A short causal convolution of each channel, and its backward.

Memory is the bound. A thread keeps a few channels' weights in registers, and slides their window
along a run of one sequence's tokens, so only the rows just before a run are read twice. A run's
tokens lie `dilation` apart, which makes every dilation the same program.

The backward pass slides a second window, of the sums' gradients, and so finishes the gradient of
the token that has just left the first. Its walk goes on past a sequence's end by the length of the
state: it starts with the old state's gradient, and ends by taking in the new state's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable import activations, assertions
from tileops_portable.authoring import RowTile
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    clamped,
    divide,
    in_vectors,
    opaque,
    optional,
    quotient,
    strided,
)
from tileops_portable.rows.programs.tiling import alloc_rows, wide
from tileops_portable.subquadratic.causal_conv import Filter

_LINE_BYTES = 128
_PASSES = {**QUICK_PROVER, "tl.enable_fast_math": True}


@dataclass(frozen=True)
class Run:
    """A block's work. Positions count from its sequence's start, and the state's are negative."""

    sequence: Expr
    batch: Expr
    start: Expr
    length: Expr
    first: Expr
    """The position of its first token."""
    column: Expr
    number: Expr


def _rows(conv: Filter, inputs: Sequence[str], outputs: Sequence[str]) -> list[Buffer]:
    channels = in_vectors("vectors", 8)
    shapes = [(T.dynamic(f"{name}_count"), T.dynamic(f"{name}_rows"), channels) for name in outputs]
    return [
        *(strided(name, (None, None, channels), conv.dtype) for name in inputs),
        *(T.Tensor(shape, conv.dtype) for shape in shapes),
    ]


def _matrix(name: str, dtype: str) -> Buffer:
    return strided(name, (None, in_vectors(f"{name}_vectors", 8)), dtype)


def _tiles(conv: Filter, count: int, dtype: str) -> list[Buffer]:
    return [alloc_rows(conv.tile, dtype) for _ in range(count)]


def _each(macro: Any, *columns: Sequence[Any]) -> None:
    """Unroll here, since a loop in a program cannot choose among tiles."""
    for arguments in zip(*columns, strict=False):
        macro(*arguments)


@T.macro
def _check_edge(cu_seqlens: Buffer, index: Expr, total: Expr, op: str) -> None:
    count = T.meta_var(cu_seqlens.shape[0] - 1)
    if index < count:
        low, high = cu_seqlens[index], cu_seqlens[index + 1]
        begins = assertions.within(low, 0, T.Select(index == 0, 0, total))
        ends = assertions.within(high, T.Select(index == count - 1, total, 0), total)
        assertions.require_once(T.And(T.And(begins, ends), low <= high), op, "cu_seqlens")


@T.macro
def _locate(
    conv: Filter, block: Expr, x: Buffer, cu_seqlens: Buffer, sizes: Sequence[Expr], op: str
) -> Run:
    """Packed sequence `i` owns the spans from `i + (tokens before it) // span`: enough of them,
    and at least one, with no table to build."""
    dilation, run, parts, overhang = sizes
    chunk, total = T.meta_var(conv.tile.shape[1]), T.meta_var(x.shape[1])
    chunks = opaque(T.ceildiv(x.shape[2], chunk))
    number = divide(block, chunks)
    slot = divide(number, dilation)
    piece = opaque(block - number * chunks)
    T.assume(piece >= 0)
    span, phase = run * dilation, number - slot * dilation
    if conv.index_dtype is None:
        batch = divide(slot, parts)
        first = opaque((slot - batch * parts) * span + phase)
        found = T.meta_var(Run(batch, batch, 0, total, first, piece * chunk, number))
    else:
        if piece == 0:
            _check_edge(cu_seqlens, number, total, op)
        low, high = T.alloc_var("int32"), T.alloc_var("int32")
        low = 0
        high = cu_seqlens.shape[0] - 1
        while high - low > 1:
            middle = divide(low + high, 2)
            owned = quotient(clamped(cu_seqlens, middle, total) + middle * overhang, span) + middle
            low = T.Select(owned <= slot, middle, low)
            high = T.Select(owned <= slot, high, middle)
        sequence = opaque(low)
        start = opaque(clamped(cu_seqlens, sequence, total))
        length = opaque(T.max(clamped(cu_seqlens, sequence + 1, total) - start, 0))
        part = T.max(slot - sequence - quotient(start + sequence * overhang, span), 0)
        first = opaque(part * span + phase)
        found = T.meta_var(Run(sequence, 0, start, length, first, piece * chunk, number))
    return found


@T.macro
def _load(tensor: Buffer, batch: Expr, row: Expr, column: Expr, tile: Buffer) -> None:
    """A row of -1 gives zeros."""
    at = opaque(row)
    for i, j in T.Parallel(*tile.shape):
        tile[i, j] = tensor[batch, at, column + j]


@T.macro
def _store(tile: Buffer, tensor: Buffer, batch: Expr, row: Expr, column: Expr) -> None:
    """A row of -1 is dropped."""
    at = opaque(row)
    for i, j in T.Parallel(*tile.shape):
        tensor[batch, at, column + j] = tile[i, j]


def _row(run: Run, position: Expr) -> Expr:
    return T.Select(position < run.length, run.start + position, -1)


@T.macro
def _recall(x: Buffer, state: Buffer, resumes: Expr, run: Run, at: Expr, tile: Buffer) -> None:
    """The input at a position that may lie in the state."""
    if at < 0:
        row = T.Select(resumes != 0, state.shape[1] + at, -1)
        _load(state, run.sequence, row, run.column, tile)
    else:
        _load(x, run.batch, _row(run, at), run.column, tile)


@T.macro
def _prefetch(conv: Filter, x: Buffer, run: Run, at: Expr, dilation: Expr, end: Expr) -> None:
    """Ask L2 for a later turn's rows, or memory would idle during the arithmetic."""
    step = T.meta_var(_LINE_BYTES // x.dtype.bytes)
    for n, j in T.Parallel(conv.depth, conv.tile.shape[1] // step):
        position, column = at + n * dilation, run.column + j * step
        if position < T.min(end, run.length) and column < x.shape[2]:
            T.prefetch_l2(x[run.batch, run.start + position, column])


@T.macro
def _move(source: Buffer, target: Buffer) -> None:
    for i, j in T.Parallel(*target.shape):
        target[i, j] = source[i, j]


@T.macro
def _clear(tile: Buffer) -> None:
    T.clear(tile)


@T.macro
def _pick(source: Buffer, step: int, index: int, target: Buffer) -> None:
    for i, j in T.Parallel(*target.shape):
        target[i, j] = source[i, j * step + index]


@T.macro
def _place(source: Buffer, step: int, index: int, target: Buffer) -> None:
    for i, j in T.Parallel(*source.shape):
        target[i, j * step + index] = source[i, j]


def _alloc_weights(conv: Filter, dtype: str) -> Buffer:
    """All taps of a thread's channels, as they lie in memory."""
    return alloc_rows(RowTile(conv.tile.lanes, 1, conv.vector * conv.width), dtype)


@T.macro
def _load_filter(
    conv: Filter, weight: Buffer, bias: Buffer, biased: Expr, column: Expr
) -> Sequence[Buffer]:
    """Each tap, and then the bias."""
    found = T.meta_var(_tiles(conv, conv.width + 1, "float32"))
    mixed, shifts = _alloc_weights(conv, conv.weight_dtype), alloc_rows(conv.tile, bias.dtype)
    for i, j in T.Parallel(*mixed.shape):
        mixed[i, j] = weight[0, column * conv.width + j]
    row = opaque(biased - 1)
    for i, j in T.Parallel(*shifts.shape):
        shifts[i, j] = bias[row, column + j]
    _each(lambda w: _pick(mixed, conv.width, w, found[w]), range(conv.width))
    _move(shifts, found[-1])
    return found


def _dot(taps: Sequence[Buffer], window: Sequence[Buffer], i: Expr, j: Expr, total: Expr) -> Expr:
    for tap, values in zip(taps, window, strict=False):
        total = total + tap[i, j] * wide(values[i, j])
    return total


def causal_conv1d(conv: Filter) -> Any:
    X, State, Out, Last = _rows(conv, ("x", "state"), ("out", "last"))
    Weight, Bias = _matrix("weight", conv.weight_dtype), _matrix("bias", conv.weight_dtype)
    Edges = optional(T.dynamic("edges"), conv.index_dtype)
    width, depth, (_, chunk) = conv.width, conv.depth, conv.tile.shape

    @T.macro
    def convolve(
        taps: Sequence[Buffer], window: Sequence[Buffer], activates: Expr, result: Buffer
    ) -> None:
        for i, j in T.Parallel(1, chunk):
            total = _dot(taps[:width], window, i, j, taps[width][i, j])
            result[i, j] = T.Select(activates != 0, activations.activate(total, "silu"), total)

    def slide(
        x: Buffer, out: Buffer, run: Run, tiles: Sequence[Any], sizes: Sequence[Expr]
    ) -> None:
        (taps, rows, (result,)), (at, dilation, activates) = tiles, sizes
        places = [_row(run, at + n * dilation) for n in range(depth)]
        for place, tile in zip(places, rows[width - 1 :], strict=True):
            _load(x, run.batch, place, run.column, tile)
        for n, place in enumerate(places):
            convolve(taps, rows[n:], activates, result)
            _store(result, out, run.batch, place, run.column)
        _each(_move, rows[depth:], rows)

    def keep(x: Buffer, state: Buffer, last: Buffer, run: Run, tile: Buffer, *sizes: Expr) -> None:
        resumes, dilation = sizes
        for n in range(width - 1):
            row = run.first + n * dilation
            _recall(x, state, resumes, run, run.length - last.shape[1] + row, tile)
            _store(tile, last, run.sequence, row, run.column)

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
        T.annotate_pass_configs(_PASSES)
        with T.Kernel(runs * T.ceildiv(x.shape[2], chunk), threads=conv.tile.threads) as block:
            T.annotate_min_blocks_per_sm(conv.resident)
            assume_aligned(x, weight, bias, state)
            sizes = T.meta_var((dilation, run, parts, 0))
            own = _locate(conv, block, x, cu_seqlens, sizes, "causal_conv1d")
            rows = T.meta_var(_tiles(conv, width - 1 + depth, conv.dtype))
            spare = T.meta_var(_tiles(conv, 1, conv.dtype))
            taps = T.meta_var(_load_filter(conv, weight, bias, biased, own.column))
            _recall_window(conv, x, state, resumes, own, own.first, dilation, rows)
            for step in T.serial(_steps(own.first, own.length, dilation, run, depth)):
                at = opaque(own.first + step * depth * dilation)
                _prefetch(conv, x, own, at + ahead * dilation, dilation, own.first + run * dilation)
                slide(x, out, own, (taps, rows, spare), (at, dilation, activates))
            if own.first < dilation:
                keep(x, state, last, own, spare[0], resumes, dilation)

    return program


def _recall_window(
    conv: Filter,
    x: Buffer,
    state: Buffer,
    resumes: Expr,
    run: Run,
    first: Expr,
    dilation: Expr,
    rows: Sequence[Buffer],
) -> None:
    for n in range(conv.width - 1):
        _recall(x, state, resumes, run, first - (conv.width - 1 - n) * dilation, rows[n])


def _steps(first: Expr, end: Expr, dilation: Expr, most: Expr, depth: int) -> Expr:
    """Turns of `depth` tokens, for those from `first` up to `end`, but for `most` at the most."""
    tokens = quotient(T.max(end - first, 0) + dilation - 1, dilation)
    return divide(T.min(tokens, most) + depth - 1, depth)


def causal_conv1d_backward(conv: Filter) -> Any:
    Grad, GradState, X, State, DX, DState = _rows(
        conv, ("grad", "grad_state", "x", "state"), ("dx", "dstate")
    )
    Weight, Bias = _matrix("weight", conv.weight_dtype), _matrix("bias", conv.weight_dtype)
    WeightShares, BiasShares = (_matrix(f"{n}_shares", "float32") for n in ("weight", "bias"))
    Edges = optional(T.dynamic("edges"), conv.index_dtype)
    width, depth, (_, chunk) = conv.width, conv.depth, conv.tile.shape

    @T.macro
    def pull_back(
        taps: Sequence[Buffer], window: Sequence[Buffer], grads: Buffer, acts: Expr, pull: Buffer
    ) -> None:
        for i, j in T.Parallel(1, chunk):
            total = _dot(taps[:width], window, i, j, taps[width][i, j])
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
            _each(lambda s, v: add_product(s, pulls[0], v), shares, (*window[:width], None))
            if at < run.length:
                T.clear(result)
            else:
                _load(tensors[0], run.sequence, at - run.length, run.column, result)
            for i, j in T.Parallel(1, chunk):
                result[i, j] = _dot(taps[:width], pulls, i, j, wide(result[i, j]))
            if at < reach:
                _store(result, tensors[2], run.sequence, at, run.column)
            else:
                _store(result, tensors[1], run.batch, run.start + at - reach, run.column)

    def slide(
        tensors: Sequence[Buffer], run: Run, tiles: Sequence[Any], sizes: Sequence[Expr]
    ) -> None:
        (taps, rows, grads, pulls, shares), (at, end, dilation, activates) = tiles, sizes
        for n in range(depth):
            place = _row(run, at + n * dilation)
            _load(tensors[0], run.batch, place, run.column, rows[width - 1 + n])
            _load(tensors[1], run.batch, place, run.column, grads[n])
        for n in range(depth):
            pull_back(taps, rows[n:], grads[n], activates, pulls[width - 1 + n])
            held = taps, rows[n:], pulls[n : n + width][::-1], shares, grads[n]
            finish(tensors[2:], run, held, (at + n * dilation, end, (width - 1) * dilation))
        _each(_move, rows[depth:], rows)
        _each(_move, pulls[depth:], pulls)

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
        T.annotate_pass_configs(_PASSES)
        with T.Kernel(runs * T.ceildiv(x.shape[2], chunk), threads=conv.tile.threads) as block:
            T.annotate_min_blocks_per_sm(conv.resident)
            assume_aligned(grad, grad_state, x, weight, bias, state, weight_shares, bias_shares)
            reach = (width - 1) * dilation
            sizes = T.meta_var((dilation, run, parts, reach))
            own = _locate(conv, block, x, cu_seqlens, sizes, "causal_conv1d_backward")
            rows = T.meta_var(_tiles(conv, width - 1 + depth, conv.dtype))
            grads = T.meta_var(_tiles(conv, depth, conv.dtype))
            pulls = T.meta_var(_tiles(conv, width - 1 + depth, "float32"))
            shares = T.meta_var(_tiles(conv, width + 1, "float32"))
            taps = T.meta_var(_load_filter(conv, weight, bias, biased, own.column))
            _each(_clear, (*pulls[: width - 1], *shares))
            begin = opaque(T.Select(own.first < dilation, own.first, own.first - reach))
            end = opaque(T.min(own.first + run * dilation, own.length + reach))
            _recall_window(conv, x, state, resumes, own, begin, dilation, rows)
            for step in T.serial(_steps(begin, end, dilation, run + width, depth)):
                at = opaque(begin + step * depth * dilation)
                _prefetch(conv, x, own, at + ahead * dilation, dilation, end)
                _prefetch(conv, grad, own, at + ahead * dilation, dilation, end)
                tiles = T.meta_var((taps, rows, grads, pulls, shares))
                slide((x, grad, grad_state, dx, dstate), own, tiles, (at, end, dilation, activates))

            mixed = _alloc_weights(conv, "float32")
            _each(lambda w: _place(shares[w], width, w, mixed), range(width))
            for i, j in T.Parallel(1, chunk * width):
                weight_shares[own.number, own.column * width + j] = mixed[i, j]
            for i, j in T.Parallel(1, chunk):
                bias_shares[own.number, own.column + j] = shares[width][i, j]

    return program
