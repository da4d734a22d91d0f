"""Synchronisation. A core's pipes run side by side, and only flags keep them in order.

    MTE2  global memory → L1, UB      MTE1  L1 → L0A, L0B      M  the matrix product
    MTE3  UB → global memory          FIX   L0C → global memory
    V     vector arithmetic           S     the scalar unit, which issues all the others' work

The compiler can insert flags, but it puts each wait right after its set and drains every pipe at
each branch, so a load never overlaps arithmetic. The simulator checks the ones placed here.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import tilelang.language as T

from tileops_ascend.authoring.language import Buffer, Expr, divide, emit, let
from tileops_ascend.authoring.program import Program
from tileops_ascend.authoring.tensors import Matrix

# Flag 0 is for waits that follow their set at once, here and in the instruction library. CANN
# reserves those above these.
_LAST_FLAG, _LAST_CROSS_FLAG = 5, 10
_CUBE_PIPES = {"mte1", "m", "fix"}


def order(first: str, then: str) -> None:
    """What pipe `then` is given from now on waits for all that `first` has been given."""
    emit(T.set_flag(first, then, 0))
    emit(T.wait_flag(first, then, 0))


def _new_flag(program: Program, kind: object, last: int) -> int:
    program.flags[kind] += 1
    if program.flags[kind] > last:
        raise ValueError(f"a 910B has only {last} flags for {kind}")
    return program.flags[kind]


class Channel:
    """Tiles that one pipe fills and another drains, in turns."""

    def __init__(self, program: Program, producer: str, consumer: str, *tiles: Buffer) -> None:
        self.tiles = tiles
        self._core = "cube" if {producer, consumer} & _CUBE_PIPES else "vector"
        self._full, self._free = (
            (*pipes, _new_flag(program, pipes, _LAST_FLAG))
            for pipes in ((producer, consumer), (consumer, producer))
        )
        program.channels.append(self)

    @contextmanager
    def fill(self) -> Iterator[Buffer]:
        """Gives the first tile."""
        emit(T.wait_flag(*self._free))
        yield self.tiles[0]
        emit(T.set_flag(*self._full))

    @contextmanager
    def drain(self) -> Iterator[Buffer]:
        self.acquire()
        yield self.tiles[0]
        self.release()

    def acquire(self) -> None:
        emit(T.wait_flag(*self._full))

    def release(self) -> None:
        emit(T.set_flag(*self._free))

    def open(self, core: str) -> None:
        if core == self._core:
            self.release()

    def close(self, core: str) -> None:
        if core == self._core:
            emit(T.wait_flag(*self._free))


class Ring:
    """Tiles that go between a cube core and its vector cores, through a workspace.

    A flag between cores is a counter. The cube passes its wait once both vector cores have set it.
    Turn `n` uses slot `n % depth`, so a ring must be empty when its turns start again from 0.
    """

    def __init__(
        self,
        program: Program,
        name: str,
        producer: str,
        shape: tuple[int, int],
        dtype: str,
        depth: int,
    ) -> None:
        self._program, self._producer, self._depth = program, producer, depth
        self._rows, self.pitch = shape
        self.memory: Matrix = program.workspace(name, depth * self._rows, self.pitch, dtype)
        self._full, self._free = (_new_flag(program, "cores", _LAST_CROSS_FLAG) for _ in range(2))
        program.channels.append(self)

    def offset(self, turn: Expr, row: Expr = 0) -> Expr:
        slot = self._program.block * self._depth + divide(turn, self._depth)[1]
        return let((slot * self._rows + row) * self.pitch)

    @contextmanager
    def fill(self) -> Iterator[Matrix]:
        emit(T.wait_cross_flag(self._free))
        yield self.memory
        emit(T.set_cross_flag("fix" if self._producer == "cube" else "mte3", self._full))

    @contextmanager
    def drain(self) -> Iterator[Matrix]:
        self.acquire()
        yield self.memory
        self.release()

    def acquire(self) -> None:
        emit(T.wait_cross_flag(self._full))

    def release(self) -> None:
        emit(T.set_cross_flag("mte2", self._free))

    def open(self, core: str) -> None:
        for _ in range(self._depth if core != self._producer else 0):
            self.release()

    def close(self, core: str) -> None:
        for _ in range(self._depth if core == self._producer else 0):
            emit(T.wait_cross_flag(self._free))
