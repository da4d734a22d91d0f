"""Divide a vector core's rows by their totals, and store them and their `lse`."""

from tileops_ascend.attention.programs.problem import Heads, Problem, Tile
from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import order
from tileops_ascend.authoring.language import Buffer, Expr, clamp, divide, let, real, runs, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.running_softmax import RunningSoftmax
from tileops_ascend.authoring.tensors import rows_from

# A copy starts on a multiple of 32 bytes in UB, so each row's lse is spread over that many.
_LSE_WIDTH = 8


class Results:
    def __init__(self, program: Program, problem: Problem, dtype: str) -> None:
        self._program, self._problem = program, problem
        self._out, self._lse = Heads(program, "out", dtype), Heads(program, "lse", "float32")
        # A split's result stays in float32. It lies as `out` does, and after the earlier ones.
        self._parts = program.matrix("parts", "float32")
        self._part_step, self._lse_step = program.integers("parts_split lse_split")
        self._sinks = program.array("sinks", "float32")
        (self._has_sinks,) = program.integers("has_sinks")
        (self.lowest,) = program.reals("lowest")

    def allocate(self, rounded: Buffer, softmax: RunningSoftmax, row_numbers: Buffer) -> None:
        """`rounded` may share bytes with a tile that MTE2 fills."""
        self._rounded, self._softmax, self._row_numbers = rounded, softmax, row_numbers
        self._rows = int(rounded.shape[0])
        self._factor, self._other = self._program.floats("factor by_row", self._rows)
        (self._lse_rows,) = self._program.floats("lse_rows", self._rows, _LSE_WIDTH)

    def store(self, sums: Buffer, tile: Tile, first_row: Expr) -> None:
        softmax, factor, other = self._softmax, self._factor, self._other
        group, sequence = self._problem.group, tile.sequence
        self._forget_padding(clamp(sequence.live_rows - first_row, 0, self._rows))
        with when(self._has_sinks > 0, tile.split == 0):
            heads = tile.head * group
            vector.set_each(other, lambda r: self._sinks[heads + divide(first_row + r, group)[1]])
            softmax.raise_peak(other)
            vector.mul(factor, factor, softmax.shrink)
            vector.sub(other, other, softmax.peak)
            vector.exp(other, other)
            vector.add(softmax.total, softmax.total, other)

        # A total is at least 1, from its peak, or else 0, for which the result is 0.
        vector.maximum(other, softmax.total, 0.5)
        vector.div(factor, factor, other)
        vector.mul_by_row(sums, sums, factor)
        vector.convert(self._rounded, sums)
        vector.log(other, softmax.total)
        vector.add(other, other, softmax.peak)
        vector.repeat_column(self._lse_rows, other)

        order("v", "mte3")
        for run in runs(first_row, clamp(sequence.rows - first_row, 0, self._rows), group):
            place = sequence, run.unit, tile.head * group + run.within
            offset, size = let(self._out.offset(*place)), (run.count, self._problem.v_dim)
            with when(self._problem.splits == 1):
                self._out.matrix.store(rows_from(self._rounded, run.done), offset, *size)
            with when(self._problem.splits > 1):
                part = offset + tile.split * self._part_step
                self._parts.store(rows_from(sums, run.done), part, *size)
            offset = self._lse.offset(*place) + tile.split * self._lse_step
            self._lse.matrix.store(rows_from(self._lse_rows, run.done), offset, run.count, 1)
        order("mte3", "v")
        order("mte3", "mte2")

    def _forget_padding(self, live_rows: Expr) -> None:
        """Leave `factor` 1 for a live row. Make it 0 for the others, as if they had seen no key."""
        softmax, live, floor = self._softmax, self._factor, self._other
        vector.mul(live, self._row_numbers, -1.0)
        vector.add(live, live, real(live_rows))
        vector.maximum(live, live, 0.0)
        vector.minimum(live, live, 1.0)
        vector.mul(softmax.total, softmax.total, live)
        vector.mul(floor, live, -1.0)
        vector.add(floor, floor, 1.0)
        vector.mul(floor, floor, self.lowest)
        vector.mul(softmax.peak, softmax.peak, live)
        vector.add(softmax.peak, softmax.peak, floor)
