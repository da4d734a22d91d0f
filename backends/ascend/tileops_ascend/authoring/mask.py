"""Comparisons, and choices by them. Unlike a product with 0, a choice clears NaN."""

import tilelang.language as T
from tvm import tir

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import Buffer, Expr
from tileops_ascend.authoring.program import Program

_compare, _select = vector.in_order(T.tile.compare), vector.in_order(T.tile.select)


class Mask:
    """A bit for each value of a tile of `size`, which is a multiple of 256."""

    def __init__(self, program: Program, size: int, name: str = "mask") -> None:
        self._program, self._size = program, size
        self.bits = program.tile("ub", name, (size // 8,), "uint8")
        program.keep_scratch(4 * size, f"choosing by {name}")

    def compare(self, x: Buffer, relation: str, y: Buffer | Expr) -> None:
        """`relation` is "EQ", "GE", "GT" or "LT". None of them holds for NaN."""
        _compare(self.bits, self._flat(x), self._flat(y), relation)

    def choose(self, out: Buffer, yes: Buffer, no: Buffer | Expr) -> None:
        by_tile = isinstance(no, tir.Buffer)
        if not by_tile:  # The scalar unit puts the number in scratch that may still be in use.
            order("v", "s")
        mode = "VSEL_TENSOR_TENSOR_MODE" if by_tile else "VSEL_TENSOR_SCALAR_MODE"
        _select(self._flat(out), self.bits, self._flat(yes), self._flat(no), mode)

    def _flat(self, operand: Buffer | Expr) -> Buffer | Expr:
        """The chip takes an instruction for each row."""
        if isinstance(operand, tir.Buffer) and len(operand.shape) > 1:
            return self._program.view(operand, (self._size,))
        return operand
