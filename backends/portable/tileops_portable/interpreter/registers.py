"""Memory that each thread has to itself: `T.alloc_var` and `T.alloc_local`."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from tileops_portable.interpreter.lanes import ACTIVE, ALL, NEST, Array, Scope, unsupported
from tileops_portable.interpreter.memory import check_inside, convert, uninitialised

Place = tuple[int, ...]


class Registers:
    """Each element holds one value for all lanes, or an array of theirs."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        places = product(*map(range, shape))
        self.cells: dict[Place, Array] = dict.fromkeys(places, uninitialised((), dtype))

    def load(self, indices: Sequence[Array], scope: Scope) -> Array:
        value = None
        for place, lanes in self._places(indices, scope):
            cell = self.cells[place]
            if cell is None:
                raise unsupported("a read of a variable that T.Parallel left with several values")
            if (nest := scope[NEST]) and (self, place) not in nest.written:
                nest.inputs.add((self, place))
            value = cell if value is None else np.where(lanes, cell, value)
        return uninitialised((), self.dtype) if value is None else value

    def store(self, indices: Sequence[Array], value: Array, scope: Scope) -> None:
        value = convert(value, self.dtype)
        for place, lanes in self._places(indices, scope):
            if nest := scope[NEST]:
                if (self, place) in nest.inputs:
                    raise unsupported("a variable that iterations of T.Parallel pass to each other")
                nest.written[self, place] = nest.written.get((self, place), False) | lanes
            if lanes is ALL:
                self.cells[place] = value
            else:
                old = self.cells[place]
                old = uninitialised((), self.dtype) if old is None else old
                self.cells[place] = np.where(lanes, value, old)

    def _places(self, indices: Sequence[Array], scope: Scope) -> list[tuple[Place, Array]]:
        """Each element that an active lane names, and the lanes that name it."""
        active = scope[ACTIVE]
        if np.ndarray not in map(type, indices) and (place := tuple(indices)) in self.cells:
            return [(place, active)]
        check_inside(self.shape, indices, active)
        naming = (reduce(np.logical_and, map(np.equal, indices, at), active) for at in self.cells)
        return [(at, lanes) for at, lanes in zip(self.cells, naming, strict=True) if lanes.any()]


class Nest:
    """What one run of a `T.Parallel` nest does to registers. Only the layout says which thread
    runs which iteration, so the interpreter refuses what would depend on that."""

    def __init__(self) -> None:
        self.inputs: set[tuple[Registers, Place]] = set()
        self.written: dict[tuple[Registers, Place], Array] = {}

    def finish(self) -> None:
        """A variable keeps its value if every iteration that set it agrees, as on a flag."""
        for (registers, place), lanes in self.written.items():
            cell, lanes = np.broadcast_arrays(registers.cells[place], lanes)
            values = cell[lanes]
            registers.cells[place] = values[0] if np.unique(values).size == 1 else None
