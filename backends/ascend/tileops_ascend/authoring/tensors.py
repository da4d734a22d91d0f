"""Tensors in global memory, and copies between them and tiles."""

from typing import NamedTuple

import tilelang.language as T
from tvm import ir, tir

from tileops_ascend.authoring.language import Buffer, Expr, bind, emit, integer, let

_MOST_ROWS = 4095
KINDS = ("float16", "bfloat16", "float32")
"""As `operands.FLOATS` orders them."""


def region(buffer: Buffer, starts: tuple[Expr, ...], sizes: tuple[Expr, ...]) -> Buffer:
    ranges = [ir.Range.from_min_extent(*pair) for pair in zip(starts, sizes, strict=True)]
    return tir.BufferRegion(buffer, ranges)


def rows_from(tile: Buffer, first: Expr) -> Buffer:
    """The start of a row of a tile in UB, for a copy that says itself how many rows it takes."""
    return region(tile, (T.Cast("int32", first), 0), (1, tile.shape[1]))


class Matrix(NamedTuple):
    """Memory whose rows are `pitch` elements apart. A copy may start at any element."""

    buffer: Buffer
    pitch: Expr

    @staticmethod
    def declaration(pitch: Expr, dtype: str) -> Buffer:
        # The compiler takes a copy's pitch from the shape, and its address from the strides.
        return T.Tensor((1, _MOST_ROWS, pitch), dtype, strides=(1, pitch, 1))

    def load(self, tile: Buffer, offset: Expr, rows: Expr, columns: Expr, pad: float = 0.0) -> None:
        """Neither size may be 0. The rest of a whole tile is filled with `pad`: 0 or -inf.

        For a constant of one row the compiler makes up a pitch, which is too long for L1.
        """
        emit(T.copy(self._window(offset, rows, columns), tile, pad_value=pad))

    def store(self, tile: Buffer, offset: Expr, rows: Expr, columns: Expr) -> None:
        emit(T.copy(tile, self._window(offset, rows, columns)))

    def _window(self, offset: Expr, rows: Expr, columns: Expr) -> Buffer:
        sizes = (n if isinstance(n, int) else T.Cast("int32", let(n)) for n in (rows, columns))
        return region(self.buffer, (let(offset), 0, 0), (1, *sizes))


class AnyFloats(NamedTuple):
    """A matrix whose dtype is a run-time `kind`, so that one program serves all three."""

    narrow: Matrix
    wide: Matrix
    kind: Expr
    """Its place in `KINDS`."""

    @property
    def pitch(self) -> Expr:
        return self.wide.pitch


class Indices(NamedTuple):
    """An optional tensor of integers. At run time `bits` is 32, 64, or 0 if it is absent."""

    narrow: Buffer
    wide: Buffer
    bits: Expr

    @property
    def given(self) -> Expr:
        return self.bits > 0

    def read(self, index: Expr, default: Expr = 0) -> Expr:
        at = let(index)
        narrow = T.if_then_else(self.given, integer(self.narrow[at]), integer(default))
        return bind(T.if_then_else(self.bits > 32, self.wide[at], narrow))
