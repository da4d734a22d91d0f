"""Reading and writing a buffer, by the rules of the memory that it lies in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tileops_portable.interpreter.boxes import Box, Indices
from tileops_portable.interpreter.lanes import (
    ACTIVE,
    ALL,
    Array,
    Evaluator,
    Node,
    Scope,
    unsupported,
    varies,
)
from tileops_portable.interpreter.memory import (
    Region,
    check_inside,
    gather,
    numpy_dtype,
    scatter,
    uninitialised,
)
from tileops_portable.interpreter.registers import Registers


def allocate(buffer: Node) -> Evaluator:
    make = Registers if is_private(buffer) else uninitialised
    shape, dtype = [*map(int, buffer.shape)], numpy_dtype(buffer.dtype)
    return lambda scope: make(shape, dtype)


def is_private(buffer: Node) -> bool:
    return buffer.scope() in ("local", "local.var")


class Access:
    """One buffer of a program. `storage` finds its memory in a scope."""

    def __init__(self, buffer: Node, storage: Evaluator) -> None:
        self.storage = storage
        self.private = is_private(buffer)
        self._global = buffer.scope() == "global"

    def box(self, indices: Indices, scope: Scope) -> Box | None:
        """Only a tensor's may reach outside it."""
        box = indices.box(self.storage(scope), scope)
        return box if box and (self._global or box.is_inside()) else None

    def load(self, indices: Sequence[Array], scope: Scope) -> Array:
        storage = self.storage(scope)
        if self.private:
            return storage.load(indices, scope)
        if not self._global:
            try:
                return storage[indices]
            except IndexError:
                check_inside(storage.shape, indices, scope[ACTIVE])
        return gather(storage, indices)

    def store(self, indices: Sequence[Array], value: Array, scope: Scope) -> None:
        storage = self.storage(scope)
        if self.private:
            storage.store(indices, value, scope)
            return
        if not self._global and scope[ACTIVE] is ALL:
            try:
                storage[indices] = value
                return
            except (IndexError, TypeError, ValueError):
                pass  # The slower way tells a mistake from lanes that agree.
        self.combine(indices, value, scope[ACTIVE], None, scope)

    def combine(
        self,
        indices: Sequence[Array],
        value: Array,
        lanes: Array,
        how: np.ufunc | None,
        scope: Scope,
    ) -> None:
        storage = self.storage(scope)
        if not self._global:
            check_inside(storage.shape, indices, lanes)
        scatter(storage, indices, value, lanes, how)


class Tile(NamedTuple):
    """A tile operator's operand."""

    access: Access
    corner: Sequence[Array]
    shape: Sequence[int]

    def is_per_lane(self) -> bool:
        return self.access.private or any(map(varies, self.corner))

    def places(self) -> list[tuple[Array, ...]]:
        return [tuple(map(np.add, self.corner, offset)) for offset in np.ndindex(*self.shape)]

    def region(self, scope: Scope) -> Region:
        if self.is_per_lane():
            raise unsupported("this operator on a tile that differs between threads")
        return Region(self.access.storage(scope), [*map(int, self.corner)], self.shape)
