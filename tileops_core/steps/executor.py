"""Turn a call's steps into one straight-line function, since host time is most of a small call.

The generated source holds no value of the call. Shapes, numbers and programs reach it as constants,
so calls with the same kinds of step share one compiled text.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch

from tileops_core.allocation import allocator
from tileops_core.plugin import Launcher
from tileops_core.steps.steps import Copy, Launch, Program, Steps
from tileops_core.steps.views import Base, View


class Loaded(NamedTuple):
    """A program that is ready to run."""

    function: Launcher
    parameters: Sequence[str] | None = None
    """Their names in order, or None if it takes them by keyword."""
    binds: bool = False
    """Whether `function` is instead called once, with a list of the arguments in which each tensor
    is `Placed`, and gives the launch. Views then cost no host time."""


class Placed(NamedTuple):
    """A view of the tensor that a bound launch gets in that place."""

    place: int
    view: View


def make_launcher(
    steps: Steps,
    inputs: Sequence[str],
    outputs: Sequence[str],
    device: torch.device,
    load: Callable[[Program], Loaded],
) -> Launcher:
    """The function takes those inputs and then those outputs."""
    given = [*(("input", name) for name in inputs), *(("output", name) for name in outputs)]
    source = _Source(given, device)
    last_use = {view.base: item for item in steps.items for view in item.views}
    for item in steps.items:
        if isinstance(item, Launch):
            source.launch(item, load(item.program))
        else:
            source.copy(item)
        for base, last in last_use.items():
            if last is item and item is not steps.items[-1]:
                source.free(base)
    return source.function()


class _Source:
    def __init__(self, given: Sequence[tuple[str, str]], device: torch.device) -> None:
        self._given, self._device = given, device
        self._tensors = {key: f"t{index}" for index, key in enumerate(given)}
        self._views: dict[View, str] = {}
        self._constants: list[Any] = []
        self._lines: list[str] = []

    def launch(self, step: Launch, loaded: Loaded) -> None:
        function, given = loaded.function, step.arguments
        if loaded.parameters is None:
            arguments = [f"{name}={self._value(value)}" for name, value in given.items()]
        elif unknown := [name for name in given if name not in loaded.parameters]:
            raise TypeError(f"{step.program.name} has no parameter {', '.join(unknown)}")
        elif loaded.binds:
            bases = [*dict.fromkeys(view.base for view in step.views)]
            values = map(given.get, loaded.parameters)
            placed = [Placed(bases.index(x.base), x) if isinstance(x, View) else x for x in values]
            function, arguments = cast(Launcher, function(placed)), [*map(self._tensor, bases)]
        else:
            arguments = [self._value(given.get(name)) for name in loaded.parameters]
        self._lines.append(f"{self._value(function)}({', '.join(arguments)})")

    def copy(self, step: Copy) -> None:
        to = self._view(step.to)
        if step.source is None:
            self._lines.append(f"{to}.zero_()")
        else:
            scaled = "" if step.factor == 1 else f".mul_({self._value(step.factor)})"
            self._lines.append(f"{to}.copy_({self._view(step.source)}.detach()){scaled}")

    def free(self, base: Base) -> None:
        if base.role == "scratch" and 0 not in base.shape:
            views = [name for view, name in self._views.items() if view.base == base]
            self._lines.append(f"del {', '.join([self._tensors[base[:2]], *views])}")

    def function(self) -> Launcher:
        constants = ", ".join(f"c{index}" for index in range(len(self._constants)))
        tensors = ", ".join(self._tensors[key] for key in self._given)
        body = "".join(f"        {line}\n" for line in self._lines or ["pass"])
        text = f"def bind({constants}):\n    def launch({tensors}):\n{body}    return launch"
        return _compiled(text)(*self._constants)

    def _value(self, value: Any) -> str:
        if isinstance(value, View):
            return self._view(value)
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def _view(self, view: View) -> str:
        """Making a view takes as long as a small launch, so each is made once."""
        if view not in self._views:
            text = self._made(view)
            if text.isidentifier():
                return text
            self._views[view] = f"v{len(self._views)}"
            self._lines.append(f"{self._views[view]} = {text}")
        return self._views[view]

    def _made(self, view: View) -> str:
        base, text = view.base, self._tensor(view.base)
        shape, stride = view.shape, view.stride
        if (ratio := view.dtype.itemsize // base.dtype.itemsize) > 1:
            shape, stride = (*shape[:-1], shape[-1] * ratio), (*(s * ratio for s in stride[:-1]), 1)
        if view.offset or (shape, stride) != (base.shape, base.stride):
            layout = [self._value(shape), self._value(stride)]
            if view.offset:
                skipped = self._value(view.offset // base.dtype.itemsize)
                layout.append(f"{text}.storage_offset() + {skipped}")
            text += f".as_strided({', '.join(layout)})"
        return text if view.dtype == base.dtype else f"{text}.view({self._value(view.dtype)})"

    def _tensor(self, base: Base) -> str:
        key, (shape, stride, dtype) = base[:2], base[2:]
        if base.role != "scratch" or key in self._tensors:
            return self._tensors[key]
        if 0 in shape:  # Only such a one may be kept: memory in a plan would break CUDA graphs.
            return self._value(torch.empty_strided(shape, stride, dtype=dtype, device=self._device))
        self._tensors[key] = name = f"t{len(self._tensors)}"
        self._lines.append(
            f"{name} = {self._value(allocator(shape, stride, dtype, self._device))}()"
        )
        return name


@cache
def _compiled(text: str) -> Callable[..., Launcher]:
    names: dict[str, Any] = {}
    exec(compile(text, "<tileops launcher>", "exec"), names)
    return names["bind"]
