"""Numbers that stand for Python objects, since only numbers can be arguments of a graph's ops."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from torch import nn

_NUMBERS = count()
_OBJECTS: WeakValueDictionary[int, Any] = WeakValueDictionary()


def new_handle(target: object) -> int:
    handle = next(_NUMBERS)
    _OBJECTS[handle] = target
    return handle


def find(handle: int) -> Any:
    return _OBJECTS[handle]


class ModuleWithHandle(nn.Module):
    """A copy gets a handle of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._handle = new_handle(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = new_handle(self)
