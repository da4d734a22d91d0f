"""Tiles on their way between global memory and float32 in UB.

Each passes through a tile of its own dtype, so the next load and the last store overlap the
arithmetic on this one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import Channel
from tileops_ascend.authoring.language import Buffer, Expr, when
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.tensors import KINDS, AnyFloats, Matrix

Memory = Matrix | AnyFloats
ANY = "any"
"""The dtype of a stream of `AnyFloats`."""
_FLOAT32 = KINDS.index("float32")


class Place(NamedTuple):
    """A tile's part of a matrix. Its methods give the arguments of `read` and `write`."""

    row: Expr
    column: Expr
    rows: Expr
    columns: Expr

    def of(self, matrix: Memory) -> tuple[Memory, Expr, Expr, Expr]:
        return matrix, self.row * matrix.pitch + self.column, self.rows, self.columns

    def along(self, vector: Memory) -> tuple[Memory, Expr, Expr, Expr]:
        """In a vector that has a value for each column."""
        return vector, self.column, 1, self.columns


class _Stream:
    def __init__(
        self, program: Program, name: str, shape: tuple[int, int], dtype: str, *pipes: str
    ) -> None:
        self._program, self._shape = program, shape
        tile = program.tile("ub", name, shape, "float32" if dtype == ANY else dtype)
        self._channel = Channel(program, *pipes, tile)

    def _copies(self, memory: Memory) -> Iterator[tuple[Matrix, Buffer]]:
        """A branch for each width of an element. A copy moves bits, whatever they mean."""
        raw = self._channel.tiles[0]
        if isinstance(memory, Matrix):
            yield memory, raw
            return
        with when(memory.kind < _FLOAT32):
            yield memory.narrow, self._program.view(raw, self._shape, "float16")
        with when(memory.kind == _FLOAT32):
            yield memory.wide, raw

    def _conversions(self, memory: Memory) -> Iterator[Buffer]:
        """A branch for each dtype."""
        raw = self._channel.tiles[0]
        if isinstance(memory, Matrix):
            yield raw
            return
        for kind, dtype in enumerate(KINDS):
            with when(memory.kind == kind):
                yield self._program.view(raw, self._shape, dtype)


class Reader(_Stream):
    def __init__(self, program: Program, name: str, shape: tuple[int, int], dtype: str) -> None:
        super().__init__(program, name, shape, dtype, "mte2", "v")

    def read(
        self, out: Buffer, source: Memory, offset: Expr, rows: Expr, columns: Expr, pad: float = 0.0
    ) -> None:
        """`AnyFloats` can be padded only with 0."""
        with self._channel.fill():
            for matrix, raw in self._copies(source):
                matrix.load(raw, offset, rows, columns, pad)
        with self._channel.drain():
            for raw in self._conversions(source):
                vector.convert(out, raw)


class Writer(_Stream):
    def __init__(self, program: Program, name: str, shape: tuple[int, int], dtype: str) -> None:
        super().__init__(program, name, shape, dtype, "v", "mte3")

    def write(self, tile: Buffer, target: Memory, offset: Expr, rows: Expr, columns: Expr) -> None:
        with self._channel.fill():
            for raw in self._conversions(target):
                vector.convert(raw, tile)
        with self._channel.drain():
            for matrix, raw in self._copies(target):
                matrix.store(raw, offset, rows, columns)
