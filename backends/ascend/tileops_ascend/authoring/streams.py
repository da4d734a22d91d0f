"""Tiles on their way between global memory and float32 in UB.

Each passes through a tile of its own dtype, so the next load and the last store overlap the
arithmetic on this one.
"""

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.channels import Channel
from tileops_ascend.authoring.language import Buffer, Expr
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.tensors import Matrix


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
