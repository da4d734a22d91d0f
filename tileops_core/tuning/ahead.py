"""Compile ahead of time: list a program's calls without running them, then build them at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from torch import Tensor

from tileops_core.composition import Composition
from tileops_core.plugin import INTERFACE_VERSION, Backend, Call, Config, Kernel, Launcher
from tileops_core.registry import registry
from tileops_core.routing import route
from tileops_core.selection import use_backend
from tileops_core.spec import Spec
from tileops_core.specs import SPECS
from tileops_core.tuning.pool import POOL, Worker
from tileops_core.tuning.progress import Progress
from tileops_core.tuning.worker import Job

_MOST_WORKERS = 16
_REHEARSALS = count()  # Plans are kept by backend name, and a kept plan lists nothing.


class _Listing(Kernel):
    name = "listing"
    deterministic = True

    def __init__(self, spec: Spec, calls: list[Call]) -> None:
        self.arguments = tuple(spec.parameters)
        self._inputs, self._calls = len(spec.tensor_names), calls

    def launcher(self, call: Call, config: Config) -> Launcher:
        self._calls.append(call)
        # A finite score would make `topk_indices` check a page that its sequence may not have.
        blank = float("-inf") if call.op == "index_scores" else 0

        def launch(*tensors: Tensor) -> None:
            for out in tensors[self._inputs :]:
                out.fill_(blank)

        return launch


@contextmanager
def rehearsal() -> Iterator[list[Call]]:
    """Inside the block, every op gives zeros (or -inf for scores) and its call is listed."""
    calls: list[Call] = []
    name = f"rehearsal-{next(_REHEARSALS)}"
    kernels = {op: [_Listing(spec, calls)] for op, spec in SPECS.items()}
    registry().add(
        Backend(
            name=name,
            interface_version=INTERFACE_VERSION,
            device_type=None,
            kernels=kernels,
            auto=False,
        )
    )
    with use_backend(name):
        yield calls


def build_all(calls: Iterable[Call], backend: str, seconds: float) -> list[str]:
    """Build every configuration of every call, so that no choice compiles. Says what failed."""
    # Jobs that are likely to share a program go to one worker, which compiles it once.
    groups: dict[str, list[Job]] = defaultdict(list)
    waiting = list(calls)
    for call in waiting:
        kernel = route(SPECS[call.op], call, (backend, None)).require_kernel()
        if isinstance(kernel, Composition):
            waiting += [part.call for part in kernel.parts]
            continue
        for config in kernel.configs(call):
            alike = repr((call.op, kernel.name, *call.tensors, next(iter(config.values()), None)))
            groups[alike].append(Job(backend, kernel.name, call, dict(config)))

    def build(worker: Worker, jobs: Sequence[Job]) -> str | None:
        for job in jobs:
            if failure := worker.ask(job, seconds):
                return f"{job.kernel} with {job.config}: {failure}"
        return None

    builds = POOL.map(build, list(groups.values()), _MOST_WORKERS)
    results = Progress(builds, "compiling", len(groups), leave=False)
    return [failure for failure in results if failure]
