"""How the programs that sum over rows go through a matrix."""

from collections.abc import Iterator

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import (
    Buffer,
    Expr,
    ceil_div,
    divide,
    every,
    least,
    real,
    select,
    when,
)
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import Place


class Walk:
    """Each core takes bands of rows in turn, and crosses a band tile by tile in each pass."""

    def __init__(self, program: Program, rows: int, columns: int) -> None:
        self._program, self.shape = program, (rows, columns)
        self.count, self.width = program.integers("count width")

    def bands(self) -> Iterator[Place]:
        """Each one's `Place` is where its rows' own values lie, in a vector."""
        for band in self._program.share(ceil_div(self.count, self.shape[0])):
            row = band * self.shape[0]
            yield Place(0, row, 1, least(self.count - row, self.shape[0]))

    def across(self, band: Place) -> Iterator[Place]:
        for column in every(0, self.width, self.shape[1]):
            columns = least(self.width - column, self.shape[1])
            yield Place(band.column, column, band.columns, columns)


class Tail:
    """Clears the columns past a row's end, for a formula that makes something of their zeros."""

    def __init__(self, program: Program, walk: Walk) -> None:
        self._walk, columns = walk, walk.shape[1]
        (self._ones,) = program.floats("tail", 1, columns)
        self._flat = program.view(self._ones, (columns,))

    def prepare(self, needed: Expr) -> None:
        kept = divide(self._walk.width, self._walk.shape[1])[1]
        with when(needed, kept > 0):
            vector.set_each(self._flat, lambda column: real(select(column < kept, 1, 0)))

    def clear(self, values: Buffer, scratch: Buffer, place: Place) -> None:
        with when(place.columns < self._walk.shape[1]):
            vector.repeat_row(scratch, self._ones)
            vector.mul(values, values, scratch)

    def lower(self, values: Buffer, scratch: Buffer, place: Place) -> None:
        """To -inf."""
        with when(place.columns < self._walk.shape[1]):
            vector.repeat_row(scratch, self._ones)
            vector.keep_where(values, values, scratch)


def add_rows(total: Buffer, terms: Buffer, part: Buffer) -> None:
    vector.row_sum(part, terms)
    vector.add(total, total, part)
