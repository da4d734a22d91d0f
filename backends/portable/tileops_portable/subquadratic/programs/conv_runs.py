"""What the causal convolution and its backward share: a thread's run of rows, and its filter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable import assertions
from tileops_portable.authoring import RowTile
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    clamped,
    divide,
    in_vectors,
    opaque,
    quotient,
    strided,
)
from tileops_portable.rows.programs.tiling import alloc_rows, wide
from tileops_portable.subquadratic.causal_conv import Filter

_LINE_BYTES = 128
PASSES = {**QUICK_PROVER, "tl.enable_fast_math": True}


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


def row_types(conv: Filter, inputs: Sequence[str], outputs: Sequence[str]) -> list[Buffer]:
    channels = in_vectors("vectors", 8)
    shapes = [
        (T.dynamic(f"{name}_count"), T.dynamic(f"{name}row_types"), channels) for name in outputs
    ]
    return [
        *(strided(name, (None, None, channels), conv.dtype) for name in inputs),
        *(T.Tensor(shape, conv.dtype) for shape in shapes),
    ]


def matrix_type(name: str, dtype: str) -> Buffer:
    return strided(name, (None, in_vectors(f"{name}_vectors", 8)), dtype)


def alloc_tiles(conv: Filter, count: int, dtype: str) -> list[Buffer]:
    return [alloc_rows(conv.tile, dtype) for _ in range(count)]


def for_each(macro: Any, *columns: Sequence[Any]) -> None:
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
def locate_run(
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
def load_row(tensor: Buffer, batch: Expr, row: Expr, column: Expr, tile: Buffer) -> None:
    """A row of -1 gives zeros."""
    at = opaque(row)
    for i, j in T.Parallel(*tile.shape):
        tile[i, j] = tensor[batch, at, column + j]


@T.macro
def store_row(tile: Buffer, tensor: Buffer, batch: Expr, row: Expr, column: Expr) -> None:
    """A row of -1 is dropped."""
    at = opaque(row)
    for i, j in T.Parallel(*tile.shape):
        tensor[batch, at, column + j] = tile[i, j]


def row_of(run: Run, position: Expr) -> Expr:
    return T.Select(position < run.length, run.start + position, -1)


@T.macro
def recall_input(x: Buffer, state: Buffer, resumes: Expr, run: Run, at: Expr, tile: Buffer) -> None:
    """The input at a position that may lie in the state."""
    if at < 0:
        row = T.Select(resumes != 0, state.shape[1] + at, -1)
        load_row(state, run.sequence, row, run.column, tile)
    else:
        load_row(x, run.batch, row_of(run, at), run.column, tile)


@T.macro
def prefetch_ahead(conv: Filter, x: Buffer, run: Run, at: Expr, dilation: Expr, end: Expr) -> None:
    """Ask L2 for a later turn's rows, or memory would idle during the arithmetic."""
    step = T.meta_var(_LINE_BYTES // x.dtype.bytes)
    for n, j in T.Parallel(conv.depth, conv.tile.shape[1] // step):
        position, column = at + n * dilation, run.column + j * step
        if position < T.min(end, run.length) and column < x.shape[2]:
            T.prefetch_l2(x[run.batch, run.start + position, column])


@T.macro
def move_tile(source: Buffer, target: Buffer) -> None:
    for i, j in T.Parallel(*target.shape):
        target[i, j] = source[i, j]


@T.macro
def clear_tile(tile: Buffer) -> None:
    T.clear(tile)


@T.macro
def _pick(source: Buffer, step: int, index: int, target: Buffer) -> None:
    for i, j in T.Parallel(*target.shape):
        target[i, j] = source[i, j * step + index]


@T.macro
def place_tap(source: Buffer, step: int, index: int, target: Buffer) -> None:
    for i, j in T.Parallel(*source.shape):
        target[i, j * step + index] = source[i, j]


def alloc_weights(conv: Filter, dtype: str) -> Buffer:
    """All taps of a thread's channels, as they lie in memory."""
    return alloc_rows(RowTile(conv.tile.lanes, 1, conv.vector * conv.width), dtype)


@T.macro
def load_filter(
    conv: Filter, weight: Buffer, bias: Buffer, biased: Expr, column: Expr
) -> Sequence[Buffer]:
    """Each tap, and then the bias."""
    found = T.meta_var(alloc_tiles(conv, conv.width + 1, "float32"))
    mixed, shifts = alloc_weights(conv, conv.weight_dtype), alloc_rows(conv.tile, bias.dtype)
    for i, j in T.Parallel(*mixed.shape):
        mixed[i, j] = weight[0, column * conv.width + j]
    row = opaque(biased - 1)
    for i, j in T.Parallel(*shifts.shape):
        shifts[i, j] = bias[row, column + j]
    for_each(lambda w: _pick(mixed, conv.width, w, found[w]), range(conv.width))
    move_tile(shifts, found[-1])
    return found


def weighted_sum(
    taps: Sequence[Buffer], window: Sequence[Buffer], i: Expr, j: Expr, total: Expr
) -> Expr:
    for tap, values in zip(taps, window, strict=False):
        total = total + tap[i, j] * wide(values[i, j])
    return total


def recall_window(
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
        recall_input(x, state, resumes, run, first - (conv.width - 1 - n) * dilation, rows[n])


def count_steps(first: Expr, end: Expr, dilation: Expr, most: Expr, depth: int) -> Expr:
    """Turns of `depth` tokens, for those from `first` up to `end`, but for `most` at the most."""
    tokens = quotient(T.max(end - first, 0) + dilation - 1, dilation)
    return divide(T.min(tokens, most) + depth - 1, depth)
