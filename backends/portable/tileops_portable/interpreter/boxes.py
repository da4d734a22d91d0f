"""Indices such as `[row + i, head, d]` name a box of a buffer, which NumPy reaches by a slice many
times sooner than by arrays of indices."""

from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tileops_portable.interpreter.lanes import ALL, Array, Evaluator, Scope, varies


class Side(NamedTuple):
    """One index."""

    offset: Evaluator | None
    loop: int | None
    """The slot of the parallel loop's index that is added to it."""

    def whole(self) -> Evaluator:
        offset, loop = self
        if loop is None:
            assert offset is not None
            return offset
        return itemgetter(loop) if offset is None else lambda scope: offset(scope) + scope[loop]


class Box(NamedTuple):
    """Its axes are the lanes'."""

    part: Array
    """A view of what lies inside the buffer."""
    shape: tuple[int, ...]

    def is_inside(self) -> bool:
        return bool(self.part.shape == self.shape)

    def read(self) -> Array:
        if self.is_inside():
            return self.part.copy("K")[()]
        values = np.zeros_like(self.part, shape=self.shape)
        values[tuple(map(slice, self.part.shape))] = self.part
        return values

    def write(self, values: Array, active: Array) -> bool:
        """False, with nothing written, if lanes that differ would share a place."""
        if not self.is_inside():
            values, active = self._inside(values), self._inside(active)
        try:
            np.copyto(self.part, values, "unsafe", True if active is ALL else active)
        except (ValueError, OverflowError):
            return False
        return True

    def _inside(self, values: Array) -> Array:
        sizes = zip(self.part.shape, self.shape, strict=True)
        cuts = [slice(kept if kept < whole else None) for kept, whole in sizes]
        return values[(..., *cuts[-values.ndim :])] if varies(values) else values


class Indices:
    def __init__(self, sides: Sequence[Side], may_name_a_box: bool) -> None:
        self.may_name_a_box = may_name_a_box
        self._sides, self._whole = sides, [side.whole() for side in sides]

    def evaluate(self, scope: Scope) -> tuple[Array, ...]:
        return tuple([index(scope) for index in self._whole])

    def box(self, array: Array, scope: Scope) -> Box | None:
        """None if an offset differs between lanes, or if the first corner is outside the array."""
        key: list[int | slice] = []
        loops = []
        for (offset, loop), size in zip(self._sides, array.shape, strict=True):
            if offset is None:
                start = 0
            elif varies(start := offset(scope)):
                return None
            if loop is None:
                key.append(int(start))  # An array of no dimensions would make a copy.
            else:
                index = scope[loop]
                start = int(start) + index.item(0)
                key.append(slice(start, start + index.size))
                loops.append(index.shape)
            if not 0 <= start < size:
                return None
        added, order, shape = _arrangement(*loops)
        return Box(array[(*key, *added)].transpose(order), shape)


@lru_cache(1024)
def _arrangement(*loops: tuple[int, ...]) -> tuple[tuple[object, ...], list[int], tuple[int, ...]]:
    """From the shapes of the loops' indices: what adds the other lanes' axes to a slice, the
    order to put all axes in, and the shape then."""
    shape = np.broadcast_shapes(*loops)
    used = [len(shape) - len(loop) for loop in loops]
    others = [axis for axis in range(len(shape)) if axis not in used]
    return (*[None] * len(others), ...), np.argsort(used + others).tolist(), shape
