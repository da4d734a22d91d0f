"""What a call does on the device, as a list. Making it needs no compiler and no device."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import torch

from tileops_core.steps.views import Base, View

PROGRAM_LOG = "TILEOPS_PROGRAM_LOG"
"""Names a file that gets a line for each launch that is planned. `make test` learns from it which
tests an edit can affect."""


class Program(NamedTuple):
    """What to compile: where its source is, and all that is fixed at compile time."""

    path: str
    static: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, factory: Callable[..., Any], /, **static: Any) -> "Program":
        """The one that a module's top-level function returns for these arguments."""
        return cls(f"{factory.__module__}:{factory.__name__}", tuple(sorted(static.items())))

    @property
    def name(self) -> str:
        return self.path.rpartition(":")[2]


def programs_in(package: str) -> Callable[..., Program]:
    """Gives `program("module:name", **static)`, which names a program in that package."""
    return lambda path, /, **static: Program(f"{package}.{path}", tuple(sorted(static.items())))


class Launch(NamedTuple):
    program: Program
    arguments: Mapping[str, Any]
    """Views and numbers, by the names of the program's parameters."""

    @property
    def views(self) -> list[View]:
        return [value for value in self.arguments.values() if isinstance(value, View)]


class Copy(NamedTuple):
    """Set `to` to `factor` times `source`, or to zeros if there is no source."""

    to: View
    source: View | None
    factor: float = 1.0

    @property
    def views(self) -> list[View]:
        return [self.to] if self.source is None else [self.to, self.source]


class Steps:
    """A kernel fills it in order."""

    def __init__(self, every_config: bool = False) -> None:
        self.every_config = every_config
        """Whether they are only to list programs, which must serve any size. A kernel that another
        runs then adds the steps of each of its configurations."""
        self.items: list[Launch | Copy] = []
        self._scratch: dict[str, Base] = {}
        self._copies_back: dict[Base, Copy] = {}

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> View:
        """Contiguous and uninitialised memory, which lives from its first use to its last."""
        while name in self._scratch:
            name += "'"
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._scratch[name] = Base("scratch", name, tuple(shape), strides, dtype)
        return View.of(self._scratch[name])

    def launch(self, program: Program, /, **arguments: Any) -> None:
        """A parameter that is not named gets None."""
        if log := os.environ.get(PROGRAM_LOG):
            with open(log, "a") as file:
                print(program.path, file=file)
        self.items.append(launch := Launch(program, arguments))
        for view in launch.views:
            if view.base in self._copies_back:
                self.items.append(self._copies_back.pop(view.base))

    def copy(self, to: View, source: View | None, factor: float = 1.0) -> None:
        """`source` broadcasts, and may have another dtype. None stands for zeros."""
        self.items.append(Copy(to, source, factor))

    def zero(self, view: View) -> None:
        """For padding that the programs leave alone."""
        self.items.append(Copy(view, None))

    def copy_of(self, view: View, dtype: torch.dtype | None = None, factor: float = 1.0) -> View:
        """A contiguous one."""
        result = self.scratch(f"{view.base.name}_copy", view.shape, dtype or view.dtype)
        self.copy(result, view, factor)
        return result

    @overload
    def read(self, view: View, shape: Sequence[int] | None = None, align: int = 1) -> View: ...
    @overload
    def read(self, view: None, shape: Sequence[int] | None = None, align: int = 1) -> None: ...
    def read(
        self, view: View | None, shape: Sequence[int] | None = None, align: int = 1
    ) -> View | None:
        """An input, as `View.in_rows` shows it, or else a copy whose rows are padded with zeros."""
        if view is None:
            return None
        shape = view.shape if shape is None else tuple(shape)
        if found := view.in_rows(shape, align):
            return found
        padded = self._padded(view, shape, align, view.dtype)
        if padded.shape != shape:
            self.zero(padded[..., shape[-1] :])
        self.copy(padded[..., : shape[-1]].view(view.shape), view)
        return padded

    def write(
        self,
        view: View,
        shape: Sequence[int] | None = None,
        align: int = 1,
        dtype: torch.dtype | None = None,
    ) -> View | None:
        """An output, as `View.in_rows` shows it, or else scratch that is copied to it after the
        launch that takes it. None if it has no elements."""
        if 0 in view.shape:
            return None
        shape, dtype = view.shape if shape is None else tuple(shape), dtype or view.dtype
        if dtype == view.dtype and (found := view.in_rows(shape, align)):
            return found
        padded = self._padded(view, shape, align, dtype)
        self._copies_back[padded.base] = Copy(view, padded[..., : shape[-1]].view(view.shape))
        return padded

    def _padded(self, view: View, shape: Sequence[int], align: int, dtype: torch.dtype) -> View:
        width = -(-shape[-1] // align) * align
        return self.scratch(f"{view.base.name}_copy", (*shape[:-1], width), dtype)

    @property
    def programs(self) -> list[Program]:
        return [*dict.fromkeys(item.program for item in self.items if isinstance(item, Launch))]

    def passes_whole(self, name: str) -> bool:
        """Whether the programs get that input just as the caller gave it."""
        return all(
            isinstance(item, Launch) and view.is_whole
            for item in self.items
            for view in item.views
            if view.base[:2] == ("input", name)
        )

    def describe(self) -> Iterator[tuple[str, str]]:
        """A label and a text for each step, and for each scratch tensor before its first use."""
        unseen = {base for base in self._scratch.values() if 0 not in base.shape}
        for item in self.items:
            for base in (view.base for view in item.views):
                if base in unseen:
                    unseen.remove(base)
                    dtype = str(base.dtype).removeprefix("torch.")
                    yield "scratch", f"{base.name}: {dtype} {list(base.shape)}"
            if isinstance(item, Launch):
                yield "program", item.program.name
            elif item.source is None:
                yield "zero", f"the padding of {item.to.base.name}"
            else:
                yield "copy", f"{item.source.base.name} to {item.to.base.name}"
