"""Products of tiles in L1. One half of L0A and L0B loads while the other half multiplies."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import tilelang.language as T

from tileops_ascend.authoring.channels import Channel
from tileops_ascend.authoring.language import Buffer, Expr, emit
from tileops_ascend.authoring.program import Program

_HALF_OF_L0 = (128, 128)


class Cube:
    def __init__(self, program: Program, dtype: str) -> None:
        def half(index: int) -> Channel:
            tiles = (program.tile(m, f"{m}_{index}", _HALF_OF_L0, dtype) for m in ("L0A", "L0B"))
            return Channel(program, "mte1", "m", *tiles)

        self._program, self._dtype = program, dtype
        self._halves = cycle([half(0), half(1)])

    def in_l1(self, name: str, *shapes: tuple[int, int]) -> Channel:
        """Operands of those shapes."""
        return Channel(self._program, "mte2", "mte1", *self._tiles("L1", name, shapes, self._dtype))

    def in_l0c(self, name: str, *shapes: tuple[int, int]) -> Channel:
        """Sums of those shapes."""
        return Channel(self._program, "m", "fix", *self._tiles("L0C", name, shapes, "float32"))

    def _tiles(self, memory: str, name: str, shapes: Iterable[Any], dtype: str) -> list[Buffer]:
        return [self._program.tile(memory, f"{name}_{n}", s, dtype) for n, s in enumerate(shapes)]

    def multiply(
        self,
        sums: Buffer,
        a: Buffer,
        b: Buffer,
        first: Expr,
        trans_a: bool = False,
        trans_b: bool = False,
    ) -> None:
        """Add `op(a) @ op(b)` to a tile in L0C, which starts from 0 if this is the `first`."""
        half = next(self._halves)
        (rows, columns), depth = map(int, sums.shape), int(a.shape[0 if trans_a else 1])
        left = self._program.view(half.tiles[0], (rows, depth))
        right = self._program.view(half.tiles[1], (depth, columns))
        with half.fill():
            emit(T.copy(a, left, transpose=trans_a))
            emit(T.copy(b, right, transpose=trans_b))
        with half.drain():
            emit(T.mma(left, right, sums, init=first))
            emit(T.pipe_barrier("m"))
