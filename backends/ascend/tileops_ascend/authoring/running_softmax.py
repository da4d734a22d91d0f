"""Softmax over rows that arrive in pieces: each row's greatest value so far, and its sum."""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import Buffer, Expr
from tileops_ascend.authoring.program import Program


class RunningSoftmax:
    def __init__(self, program: Program, rows: int) -> None:
        tiles = program.floats("peak total shrink piece", rows)
        self.peak, self.total, self.shrink, self._piece = tiles

    def start(self, lowest: Expr) -> None:
        """A finite peak keeps a piece of only -inf from making NaN."""
        vector.fill(self.peak, lowest)
        vector.fill(self.total, 0.0)

    def add(self, values: Buffer) -> None:
        """Turn values into exp(value - peak). Earlier pieces must be multiplied by `shrink`."""
        vector.row_max(self._piece, values)
        self.raise_peak(self._piece)
        self.weigh(values)
        vector.row_sum(self._piece, values)
        vector.add(self.total, self.total, self._piece)

    def raise_peak(self, candidates: Buffer) -> None:
        vector.convert(self.shrink, self.peak)
        vector.maximum(self.peak, self.peak, candidates)
        vector.sub(self.shrink, self.shrink, self.peak)
        vector.exp(self.shrink, self.shrink)
        vector.mul(self.total, self.total, self.shrink)

    def weigh(self, values: Buffer) -> None:
        vector.sub_by_row(values, values, self.peak)
        vector.exp(values, values)
