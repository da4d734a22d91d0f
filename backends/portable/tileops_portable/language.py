"""Declarations that every tile program uses for its run-time shapes and strides."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

Buffer = Any
"""A TileLang buffer. TileLang's own types mean nothing to a type checker."""
Expr = Any
"""A value known when the program runs."""

LOG2_E = 1.4426950408889634
VECTOR_BYTES = 16


def strided(name: str, shape: Sequence[Expr], dtype: str) -> Buffer:
    """A tensor with a unit last stride. Its other strides are 64-bit run-time values, as is
    each size given as None."""
    sizes = [T.dynamic(f"{name}_size{i}") if size is None else size for i, size in enumerate(shape)]
    strides = [T.dynamic(f"{name}_stride{i}", "int64") for i in range(len(shape) - 1)]
    return T.StridedTensor(sizes, (*strides, 1), dtype)


def optional(size: Expr, dtype: str | None) -> Buffer:
    """A vector, or with no dtype, a placeholder for which the launcher passes None."""
    return T.Tensor((1,), "int32") if dtype is None else T.Tensor((size,), dtype)


def assume_aligned(*tensors: Buffer) -> None:
    """Promise that rows start and end on 16 bytes, which lets copies use the widest loads."""
    for tensor in tensors:
        for size in (*tensor.strides[:-1], tensor.shape[-1]):
            T.evaluate(T.assume(size % (VECTOR_BYTES // tensor.dtype.bytes) == 0))


def window(tensor: Buffer, batch: Expr, row: Expr, column: Expr, shape: Sequence[int]) -> Buffer:
    """The tile at `(row, column)` of a matrix, or of one matrix in a batch of them."""
    region = (slice(row, row + shape[0]), slice(column, column + shape[1]))
    return tensor[region] if len(tensor.shape) == 2 else tensor[(batch, *region)]
