"""Reduce a whole tile to one number, for the scalar unit."""

from collections.abc import Callable
from functools import reduce
from operator import add

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import Buffer, Expr, bind, choose
from tileops_ascend.authoring.program import Program

LINES = 64


class Fold:
    def __init__(self, program: Program, size: int) -> None:
        self._program, self._shape = program, (LINES, size // LINES)
        (self.lines,) = program.floats("lines", LINES)
        """The last tile's result for each of that many equal parts."""
        (self._eighths,) = program.floats("eighths", 8)

    def sum(self, tile: Buffer) -> Expr:
        return self._fold(tile, vector.row_sum, add)

    def max(self, tile: Buffer) -> Expr:
        return self._fold(tile, vector.row_max, lambda a, b: choose(a > b, a, b))

    def _fold(self, tile: Buffer, by_row: Callable[..., None], join: Callable[..., Expr]) -> Expr:
        lines = self._program.view(tile, self._shape)
        self._program.will_reduce(lines)
        by_row(self.lines, lines)
        by_row(self._eighths, self._program.view(self.lines, (8, LINES // 8)))
        order("v", "s")
        return bind(reduce(join, (vector.get_one(self._eighths, index) for index in range(8))))
