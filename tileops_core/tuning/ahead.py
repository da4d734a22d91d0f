"""Build every configuration of some calls, in workers that have the device."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tileops_core.composition import Composition
from tileops_core.plugin import Call
from tileops_core.routing import route
from tileops_core.specs import SPECS
from tileops_core.tuning.pool import POOL, Worker
from tileops_core.tuning.progress import Progress
from tileops_core.tuning.worker import Job

_MOST_WORKERS = 16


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
