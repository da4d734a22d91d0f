"""Declarations that every tile program uses for its run-time shapes and strides."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tilelang.language as T
from tilelang import tvm

from tileops_portable.authoring import VECTOR_BYTES

Buffer = Any
"""A TileLang buffer. TileLang's own types mean nothing to a type checker."""
Expr = Any
"""A value known when the program runs."""

EXCHANGE = "atomicExch"
QUICK_PROVER = {"arith.z3_rlimit": 1}
"""Pass settings for a program with many run-time indices. Z3 would spend most of the compile on
them, and remove hardly a bounds check."""


def warp_size() -> int:
    """The threads that multiply a tile together: 32, unless the program is traced for AMD's 64."""
    target = tvm.target.Target.current(allow_none=True)
    return 32 if target is None else int(target.attrs["thread_warp_size"])


def strided(name: str, shape: Sequence[Expr], dtype: str) -> Buffer:
    """A tensor with a unit last stride. Its other strides are 64-bit run-time values, as is
    each size given as None."""
    sizes = [T.dynamic(f"{name}_size{i}") if size is None else size for i, size in enumerate(shape)]
    strides = [T.dynamic(f"{name}_stride{i}", "int64") for i in range(len(shape) - 1)]
    return T.StridedTensor(sizes, (*strides, 1), dtype)


def in_vectors(name: str, vector: int, dtype: str = "int32") -> Expr:
    """A run-time size that is a multiple of `vector`, so that a bounds check on it holds for a
    whole vector at once."""
    return T.dynamic(name, dtype) * vector


def optional(size: Expr, dtype: str | None) -> Buffer:
    """A vector, or with no dtype, a placeholder for which a launch passes None."""
    return T.Tensor((1,), "int32") if dtype is None else T.Tensor((size,), dtype)


def assume_aligned(*tensors: Buffer) -> None:
    """Promise that rows start on 16 bytes, which lets copies use the widest loads."""
    for tensor in tensors:
        for stride in tensor.strides[:-1]:
            T.evaluate(T.assume(stride % (VECTOR_BYTES // tensor.dtype.bytes) == 0))


def window(tensor: Buffer, batch: Expr, row: Expr, column: Expr, shape: Sequence[int]) -> Buffer:
    """The tile at `(row, column)` of a matrix, or of one matrix in a batch of them."""
    region = (slice(row, row + shape[0]), slice(column, column + shape[1]))
    return tensor[region] if len(tensor.shape) == 2 else tensor[(batch, *region)]


@T.macro
def opaque(value: Expr) -> Expr:
    """An int32 whose formula the compiler's prover cannot see. It spends minutes on chains of
    run-time divisions and clamps; the register costs nothing."""
    cell = T.alloc_local((1,), "int32")
    cell[0] = value
    hidden = cell[0]
    return hidden


def exchange(place: Expr, value: Expr) -> Expr:
    """Store an int32 atomically, and give what was there. `place` must be inside its tensor."""
    return T.call_extern("int32", EXCHANGE, T.access_ptr(place, "rw"), value)


def divide(dividend: Expr, divisor: Expr) -> Expr:
    return opaque(quotient(dividend, divisor))


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """For values that are not negative. Signed floor division costs several times as much."""
    return T.cast(T.cast(dividend, "uint32") // T.cast(divisor, "uint32"), "int32")


def round_up_to(size: Expr, step: int) -> Expr:
    return size if step == 1 else T.ceildiv(size, step) * step


def clamped(lengths: Buffer, index: Expr, limit: Expr) -> Expr:
    """A length read on the device, as an int32 in `0..limit`. Past the tensor's end it is 0."""
    return T.cast(T.max(T.min(lengths[index], T.cast(limit, lengths.dtype)), 0), "int32")


@T.macro
def last_start(low: Expr, high: Expr, start_of: Callable[[Expr], Expr], place: Expr) -> Expr:
    """The last of `low..high` that starts at or before the place, by bisection; else `low`."""
    bounds = T.alloc_local((2,), "int32")
    bounds[0] = low
    bounds[1] = high
    while bounds[0] < bounds[1]:
        middle = opaque((bounds[0] + bounds[1] + 1) // 2)
        start = start_of(middle)
        if start <= place:
            bounds[0] = middle
        else:
            bounds[1] = middle - 1
    found = bounds[0]
    return found


def copy_layout(shape: Sequence[int], lanes: int | None = None, threads: int = 0) -> Buffer:
    """Spread a tile of 16-bit elements over the block, or so many of its `threads`: `lanes` to a
    row and a vector to each; None if it does not divide. Left to find this itself, the compiler
    takes many seconds for each copy with run-time strides."""
    rows, width = map(int, shape)
    lanes = lanes or math.gcd(width // 8, 16)
    at_once = (threads or T.get_thread_extent()) // lanes
    if rows % at_once:
        return None
    per_row = width // (8 * lanes)
    return T.Fragment(
        (rows, width),
        forward_thread_fn=lambda i, d: i % at_once * lanes + d // 8 % lanes,
        forward_index_fn=lambda i, d: (i // at_once * per_row + d // (8 * lanes)) * 8 + d % 8,
    )
