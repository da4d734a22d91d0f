"""Tiles on their way between global memory and float32 in UB.

Each passes through a tile of its own dtype, so the next load and the last store overlap the
arithmetic on this one.
"""

from typing import NamedTuple

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import Channel
from tileops_ascend.authoring.language import Buffer, Expr
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.tensors import Matrix


class Place(NamedTuple):
    """A tile's part of a matrix. Its methods give the arguments of `read` and `write`."""

    row: Expr
    column: Expr
    rows: Expr
    columns: Expr

    def of(self, matrix: Matrix) -> tuple[Matrix, Expr, Expr, Expr]:
        return matrix, self.row * matrix.pitch + self.column, self.rows, self.columns

    def along(self, vector: Matrix) -> tuple[Matrix, Expr, Expr, Expr]:
        """In a vector that has a value for each column."""
        return vector, self.column, 1, self.columns


class Reader:
    def __init__(self, program: Program, name: str, shape: tuple[int, int], dtype: str) -> None:
        self._channel = Channel(program, "mte2", "v", program.tile("ub", name, shape, dtype))

    def read(
        self, out: Buffer, source: Matrix, offset: Expr, rows: Expr, columns: Expr, pad: float = 0.0
    ) -> None:
        with self._channel.fill() as raw:
            source.load(raw, offset, rows, columns, pad)
        with self._channel.drain() as raw:
            vector.convert(out, raw)


class Writer:
    def __init__(self, program: Program, name: str, shape: tuple[int, int], dtype: str) -> None:
        self._channel = Channel(program, "v", "mte3", program.tile("ub", name, shape, dtype))

    def write(self, tile: Buffer, target: Matrix, offset: Expr, rows: Expr, columns: Expr) -> None:
        with self._channel.fill() as raw:
            vector.convert(raw, tile)
        with self._channel.drain() as raw:
            target.store(raw, offset, rows, columns)
