"""List a job's calls without running them, and the programs that those need on some device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

from torch import Tensor

from tileops_core.composition import Composition
from tileops_core.errors import CommandError
from tileops_core.plan import REHEARSAL
from tileops_core.plugin import INTERFACE_VERSION, Backend, Call, Config, Kernel, Launcher
from tileops_core.registry import registry
from tileops_core.routing import route_on
from tileops_core.selection import use_backend
from tileops_core.spec import Spec
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import Loader, RecipeKernel
from tileops_core.steps.steps import Program

_REHEARSALS = count()  # Plans are kept by backend name, and a kept plan lists nothing.
_MOST_FILLED = 1 << 20


class _Listing(Kernel):
    name = REHEARSAL
    deterministic = True

    def __init__(self, spec: Spec, calls: list[Call]) -> None:
        self.arguments = tuple(spec.parameters)
        self._inputs, self._calls = len(spec.tensor_names), calls

    def launcher(self, call: Call, config: Config) -> Launcher:
        self._calls.append(call)
        # A finite score would make `topk_indices` check a page that its sequence may not have.
        scores = call.op == "index_scores"

        def launch(*tensors: Tensor) -> None:
            for out in tensors[self._inputs :]:
                # On the CPU, memory that is never touched costs nothing.
                if scores or not out.is_floating_point() or out.numel() < _MOST_FILLED:
                    out.fill_(float("-inf") if scores else 0)

        return launch


@contextmanager
def rehearsal() -> Iterator[list[Call]]:
    """Inside the block, on this thread, each new call is listed, and no result means anything."""
    calls: list[Call] = []
    backend = Backend(
        name=f"{REHEARSAL}-{next(_REHEARSALS)}",
        interface_version=INTERFACE_VERSION,
        device_type=None,
        kernels={op: [_Listing(spec, calls)] for op, spec in SPECS.items()},
        auto=False,
    )
    with registry().holding(backend), use_backend(backend.name):
        yield calls


def cross_target(arch: str) -> tuple[Backend, Any]:
    """The backend that compiles for that architecture, and its `Loader` that needs no device."""
    for backend in registry().backends.values():
        if found := backend.cross_target(arch):
            return backend, found
    raise CommandError(f"no installed backend compiles for {arch!r}; cuda's names are as sm_90")


def programs_of(
    calls: Iterable[Call], backend: Backend, target: Any, configs: int | None = None
) -> list[Program]:
    """Those of each call's first `configs` configurations, or of all. A declined call has none."""
    found: dict[Program, None] = {}
    aimed = replace(backend, target_of=_always(target))
    kernels = [(route_on(aimed, SPECS[call.op], call).kernel, call) for call in calls]
    for kernel, call in kernels:
        if isinstance(kernel, Composition):
            kernels += [(part.kernel, part.call) for part in kernel.parts]
        elif isinstance(kernel, RecipeKernel):
            for config in kernel.configs(call)[:configs]:
                found |= dict.fromkeys(kernel.steps(call, config, configs is None).programs)
    return [*found]


@cache
def _always(target: Loader) -> Callable[[object], Loader]:
    return lambda device: target
