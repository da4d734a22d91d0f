"""Say which kernel a call would reach, without running it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tileops_core.composition import Composition
from tileops_core.dispatch import Operator
from tileops_core.plugin import Call, Config, Kernel
from tileops_core.routing import describe_call, route
from tileops_core.selection import current_selection
from tileops_core.steps.recipe import RecipeKernel
from tileops_core.tuning.choice import stored_config


@dataclass(frozen=True)
class Explanation:
    """The route of one call. `kernel` is None when every kernel declines."""

    op: str
    backend: str
    kernel: str | None
    declined: Mapping[str, str]
    """Each passed-over kernel's reason, by kernel name."""
    steps: tuple[tuple[str, str], ...] = ()
    """The kernel's programs, scratch and copies in order, if it describes them."""

    def __str__(self) -> str:
        rows = [("op", self.op), ("backend", self.backend), ("kernel", self.kernel or "none")]
        rows += [("declined", f"{name}: {reason}") for name, reason in self.declined.items()]
        rows += self.steps
        return "\n".join(f"{label:<9} {text}" for label, text in rows)

    __repr__ = __str__


def explain_call(operator: Operator, arguments: Mapping[str, Any]) -> Explanation:
    spec = operator.spec
    tensors, options = spec.split(arguments)
    call = describe_call(spec, operator.autocast(tensors), options)
    found = route(spec, call, current_selection())
    kernel = None if found.kernel is None else found.kernel.name
    config = stored_config(found) if isinstance(found.kernel, RecipeKernel) else None
    steps = tuple(_steps(found.kernel, call, config))
    return Explanation(spec.name, found.backend, kernel, found.declined, steps)


def _steps(kernel: Kernel | None, call: Call, config: Config | None) -> Iterator[tuple[str, str]]:
    if isinstance(kernel, RecipeKernel):
        yield from kernel.steps(call, config or kernel.configs(call)[0]).describe()
    elif isinstance(kernel, Composition):
        for part in kernel.parts:
            assert part.kernel is not None
            yield "part", f"{part.spec.name} on {part.kernel.name}"
            yield from _steps(part.kernel, part.call, None)
