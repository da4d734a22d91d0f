"""Gather scattered rows into a workspace, from which the cube can load them as one tile.

Rows pass through UB with no arithmetic, so the copies overlap the vector pipe's work.
"""

from collections.abc import Callable
from itertools import cycle

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import Channel, order
from tileops_ascend.authoring.language import Buffer, Expr, Run, clamp, every, runs, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.tensors import Matrix, rows_from

_STAGE_VALUES = 9216
Locate = Callable[[Run], tuple[Expr, Expr]]
"""Gives a run's offset, and 1 if it is there or 0 if it reads as zeros."""


class Stager:
    def __init__(self, program: Program, dtype: str, width: int) -> None:
        self._program, self._dtype, self._width = program, dtype, width
        self._rows = next(rows for rows in (64, 32, 16, 8) if rows * width <= _STAGE_VALUES)
        self._zeros = program.workspace("zeros", 2 * self._rows, width, dtype)

    def allocate(self, count: int) -> None:
        shape = (self._rows, self._width)
        tiles = [self._program.tile("ub", f"stage_{n}", shape, self._dtype) for n in range(count)]
        self._first = tiles[0]
        self._stages = cycle([Channel(self._program, "mte2", "mte3", tile) for tile in tiles])

    def write_zeros(self) -> None:
        """Each vector core does so first. The cube may read them once it has any tile of theirs."""
        words = self._program.view(self._first, (self._rows, self._width // 2), "float32")
        vector.fill(words, 0.0)
        order("v", "mte3")
        self._zeros.store(self._first, self._zeros_offset(), self._rows, self._width)
        order("mte3", "mte2")

    def load_zeros(self, tile: Buffer, rows: Expr, columns: Expr) -> None:
        self._zeros.load(tile, self._zeros_offset(), rows, columns)

    def _zeros_offset(self) -> Expr:
        half = 0 if self._program.half is None else self._program.half
        return (2 * self._program.block + half) * self._rows * self._width

    def copy(
        self,
        source: Matrix,
        locate: Locate,
        *,
        first: Expr,
        count: Expr,
        unit: Expr,
        columns: Expr,
        target: Matrix,
        offset: Expr,
        rows: Expr,
    ) -> None:
        """Fill `rows` of the target with `count` of the source, from `first`, and then zeros."""
        stage = next(self._stages)
        for done in every(0, rows, self._rows):
            wanted, there = (clamp(n - done, 0, self._rows) for n in (rows, count))
            with stage.fill() as tile:
                for run in runs(first + done, there, unit):
                    start, found = locate(run)
                    with when(found > 0):
                        source.load(rows_from(tile, run.done), start, run.count, columns)
                    with when(found == 0):
                        self.load_zeros(rows_from(tile, run.done), run.count, columns)
                with when(there < wanted):
                    self.load_zeros(rows_from(tile, there), wanted - there, columns)
            with stage.drain() as tile:
                target.store(tile, offset + done * target.pitch, wanted, columns)
