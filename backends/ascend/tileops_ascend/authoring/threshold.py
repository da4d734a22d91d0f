"""Find a row's largest values without sorting it: bisect on the bits of a threshold.

Each step reads the row again, from L2. A threshold is known by its key: the bits of its magnitude,
with its sign. Keys go up in `unit`s, since a 16-bit value has no lower bits.
"""

from collections.abc import Callable, Iterator

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.fold import Fold
from tileops_ascend.authoring.language import (
    INF,
    Buffer,
    Expr,
    assign,
    every,
    floor_div,
    least,
    let,
    narrow,
    real,
    select,
    serial,
    variable,
    when,
)
from tileops_ascend.authoring.mask import Mask
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.streams import ANY, Reader

PIECE = 4096
LOWEST_KEY = -0x7F800000
"""That of -inf."""


class Search:
    def __init__(self, program: Program, name: str) -> None:
        self._program, self._source = program, program.any_floats(name)
        self.count, self.width, self._unit = program.integers("count width unit")

    def allocate(self) -> None:
        program = self._program
        self._reader = Reader(program, "x_in", (1, PIECE), ANY)
        tiles = program.floats("values terms sums columns threshold", 1, PIECE)
        self.values, self.terms, self._sums, self._columns, self.threshold = tiles
        self.mask, self.fold = Mask(program, PIECE), Fold(program, PIECE)

    def start(self) -> None:
        lines = self._program.view(self._columns, (16, PIECE // 16))
        vector.pattern(self._program, lines, real, lambda line: float(line * PIECE // 16))

    def read(self, row: Expr, column: Expr) -> None:
        """Into `values`, with -inf past the row's end."""
        columns = least(self.width - column, PIECE)
        self._reader.read(self.values, self._source, row * self._source.pitch + column, 1, columns)
        with when(columns < PIECE):
            self.mask.compare(self._columns, "LT", real(columns))
            self.mask.choose(self.values, self.values, -INF)

    def pieces(self, row: Expr) -> Iterator[Expr]:
        """Reads each, and gives its first column."""
        for column in every(0, self.width, PIECE):
            self.read(row, column)
            yield column

    def set_threshold(self, key: Expr) -> None:
        key = let(key)
        bits = select(key < 0, 0 - key - (1 << 31), key)
        vector.fill(self._program.view(self.threshold, (1, PIECE), "int32"), narrow(bits))

    def ones(self) -> None:
        vector.fill(self.terms, 1.0)

    def keep(self, relation: str) -> None:
        """Clear the `terms` of the values that are not so related to the threshold."""
        self.mask.compare(self.values, relation, self.threshold)
        self.mask.choose(self.terms, self.terms, 0.0)

    def total(self, row: Expr, weigh: Callable[[], None], relation: str = "GE") -> Expr:
        """Of the `terms` that `weigh` makes from `values`, and that the threshold keeps."""
        vector.fill(self._sums, 0.0)
        for _ in self.pieces(row):
            weigh()
            self.keep(relation)
            vector.add(self._sums, self._sums, self.terms)
        return self.fold.sum(self._sums)

    def raise_key(self, key: Buffer, row: Expr, weigh: Callable[[], None], goal: Expr) -> None:
        """Move that variable up, to leave the fewest values whose total reaches the goal."""
        beyond = variable("beyond")
        assign(beyond, self._unit - LOWEST_KEY)
        for _ in serial(32):
            low, high = let(key[0]), let(beyond[0])
            half = floor_div(high - low, 2 * self._unit)
            with when(half > 0):
                middle = let(low + half * self._unit)
                self.set_threshold(middle)
                found = self.total(row, weigh)
                assign(key, select(found >= goal, middle, low))
                assign(beyond, select(found > goal, high, middle))
