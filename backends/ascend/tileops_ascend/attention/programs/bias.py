"""Attention's bias, which reaches the program as float32 with a value for each key."""

from tileops_ascend.attention.programs.problem import Block, Heads, Problem, Tile
from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import (
    Buffer,
    Expr,
    clamp,
    divide,
    serial,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.tensors import rows_from


class Bias:
    def __init__(self, program: Program, problem: Problem) -> None:
        self._problem, self._values = problem, Heads(program, "bias", "float32")
        self.given, self._boolean = program.integers("has_bias boolean_bias")
        (self._head_step,) = program.integers("bias_head")

    def apply(self, scores: Buffer, scratch: Buffer, tile: Tile, block: Block, first: Expr) -> None:
        """For the rows from `first`. They load one by one, since a copy's pitch cannot be 0."""
        group, sequence = self._problem.group, tile.sequence
        with when(self.given > 0):
            vector.fill(scratch, 0.0)
            order("v", "mte2")
            for row in serial(clamp(sequence.live_rows - first, 0, int(scores.shape[0]))):
                token, head = divide(first + row, group)
                start = self._values.offset(sequence, token, 0) + block.start
                start += (tile.head * group + head) * self._head_step
                self._values.matrix.load(rows_from(scratch, row), start, 1, block.count)
            order("mte2", "v")
            with when(self._boolean > 0):
                vector.keep_where(scores, scores, scratch)
            with when(self._boolean == 0):
                vector.add(scores, scores, scratch)
            order("v", "mte2")
