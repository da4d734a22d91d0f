"""Tune one call: try the candidates in other processes, then check and time them in this one."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from tileops_core.plan import Plan
from tileops_core.plugin import Call, Config
from tileops_core.routing import Route
from tileops_core.spec import Spec, Tensors
from tileops_core.steps.recipe import RecipeKernel
from tileops_core.timing import device_seconds
from tileops_core.tuning.agreement import agree, is_telling, rounding_of
from tileops_core.tuning.background import BACKGROUND
from tileops_core.tuning.pool import POOL, TIMED_OUT, Worker
from tileops_core.tuning.problem import Problem, storable
from tileops_core.tuning.progress import Progress
from tileops_core.tuning.stand_ins import filled, holding
from tileops_core.tuning.store import Tuning
from tileops_core.tuning.worker import Job

OVER_BUDGET = "the time budget ran out"
HANG_SECONDS = 20.0
"""A first run has hung if it takes this long, and ten times the default's as well."""
# A smaller gain may be noise.
_LEAST_GAIN = 1.02
_TIMING_SECONDS = 0.3
MOST_REPEATS = 20
# Each holds a context on the device, beside the user's model. Most candidates share programs.
_MOST_WORKERS = 3


Rejections = dict[int, str]
"""Why each failed candidate, by its index, did so."""


def search(
    spec: Spec, route: Route, tensors: Tensors, configs: Sequence[Config], budget: float
) -> Tuning | None:
    """None if these tensors cannot tell a right candidate from a wrong one, or there is no room."""
    with _if_memory_allows(spec):
        searching = _Search(spec, route, tensors, configs)
        if searching.run_default():
            return searching.choose(searching.trials(budget)())
    return None


def search_when_ready(
    spec: Spec,
    route: Route,
    tensors: Tensors,
    configs: Sequence[Config],
    budget: float,
    on_ready: Callable[[], None],
) -> Tuning | None:
    """As `search`, but the first call only has the candidates built and tried in the background."""
    problem = Problem.of(route)
    tried = BACKGROUND.get(problem)
    if tried is not None and not tried.done():
        tried.add_done_callback(lambda _: on_ready())
        return None
    with _if_memory_allows(spec):
        searching = _Search(spec, route, tensors, configs)
        if not searching.run_default():
            return None
        if tried is not None:
            # Similar sizes share a problem, but not always their candidates.
            first_call, rejected = BACKGROUND.pop(problem).result()
            if searching.has_programs_of(first_call):
                return searching.choose(rejected)
        trials, call = searching.trials(budget), route.call
        BACKGROUND.start(problem, lambda: (call, trials())).add_done_callback(lambda _: on_ready())
    return None


@contextmanager
def _if_memory_allows(spec: Spec) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        warnings.warn(f"there is too little free memory to tune {spec.name}", stacklevel=1)


class _Search:
    def __init__(
        self, spec: Spec, route: Route, tensors: Tensors, configs: Sequence[Config]
    ) -> None:
        self._spec, self._route, self._configs = spec, route, configs
        self._call, self._problem = route.call, Problem.of(route)
        named = zip(spec.tensor_names, tensors, strict=True)
        self._inputs = {name: tensor.detach() for name, tensor in named if tensor is not None}
        self._plans = {0: Plan(spec, route, configs[0])}
        self._rejected: Rejections = {}

    def run_default(self) -> bool:
        """Whether its result can tell a right candidate from a wrong one."""
        start = time.monotonic()
        self._right = self._results(0)
        telling = any(map(is_telling, self._right))
        self._run_seconds = time.monotonic() - start
        return telling

    def choose(self, rejected: Rejections) -> Tuning:
        self._rejected = dict(rejected)
        for index in range(1, len(self._configs)):
            if index not in self._rejected and (reason := self._check(index, self._right)):
                self._rejected[index] = reason
        del self._right
        return self._tuning(self._time(self._run_seconds))

    def has_programs_of(self, other: Call) -> bool:
        """Whether each candidate needs just what it did for that call."""
        kernel = self._route.require_kernel()

        def needs(call: Call) -> list[object]:
            configs = kernel.configs(call)
            if isinstance(kernel, RecipeKernel):
                return [kernel.steps(call, config).programs for config in configs]
            return [*configs]

        return needs(other) == needs(self._call)

    def _arguments(self) -> tuple[list[Tensor | None], list[Tensor]]:
        """A launch's arguments, and those of them that it writes. None of these is the user's."""
        call = self._call
        targets = {
            name: holding(self._inputs[name], call.tensors[name], call.device)
            for name in self._spec.mutates
        }
        # Poisoned, or a candidate that wrote nothing could find the last one's result there.
        outputs = [filled(meta, call.device, 255) for meta in call.outputs.values()]
        inputs = map((self._inputs | targets).get, self._spec.tensor_names)
        written = [*targets.values(), *(out for out in outputs if out.numel())]
        return [*inputs, *outputs], written

    def _results(self, index: int) -> list[Tensor]:
        arguments, written = self._arguments()
        self._plans[index].launch(*arguments)
        return written

    def trials(self, budget: float) -> Callable[[], Rejections]:
        """The work for other processes. It holds no tensor on the device."""
        values = {
            name: tensor.to("cpu", copy=True)
            for name, tensor in self._inputs.items()
            if name in self._spec.checked
        }
        problem, hang_seconds = self._problem, max(HANG_SECONDS, 10 * self._run_seconds)
        jobs = [
            Job(problem.backend, problem.kernel, self._call, dict(c), values) for c in self._configs
        ]
        label = f"tuning {problem.op} on {problem.kernel}"
        return partial(_try_elsewhere, jobs[1:], label, budget, hang_seconds)

    def _check(self, index: int, right: Sequence[Tensor]) -> str | None:
        try:
            self._plans[index] = Plan(self._spec, self._route, self._configs[index])
            found = self._results(index)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        working = [next(iter(self._inputs.values())).dtype, *(result.dtype for result in right)]
        if all(map(partial(agree, rounding=rounding_of(*working)), found, right)):
            return None
        return "its result differs from the default's"

    def _time(self, run_seconds: float) -> dict[int, float]:
        arguments, _ = self._arguments()
        contenders = {
            str(index): partial(plan.launch, *arguments)
            for index, plan in self._plans.items()
            if index not in self._rejected
        }
        repeats = min(max(3, int(_TIMING_SECONDS / run_seconds)), MOST_REPEATS)
        # Eagerly: a capture would disturb the user's other threads.
        seconds = device_seconds(contenders, self._call.device, repeats, eager=True, brief=True)
        return {int(index): taken for index, taken in seconds.items()}

    def _tuning(self, seconds: Mapping[int, float]) -> Tuning:
        stored = [{name: storable(value) for name, value in c.items()} for c in self._configs]
        for index, reason in self._rejected.items():
            warnings.warn(
                f"tuning {self._problem.kernel} left out {stored[index]}: {reason}", stacklevel=1
            )
        trials = [
            {"config": config, "seconds": seconds.get(index), "rejected": self._rejected.get(index)}
            for index, config in enumerate(stored)
        ]
        best = min(seconds, key=seconds.__getitem__)
        chosen = stored[best] if seconds[best] * _LEAST_GAIN < seconds[0] else None
        return Tuning(self._problem, chosen, OVER_BUDGET not in self._rejected.values(), trials)


def _try_elsewhere(
    jobs: Sequence[Job], label: str, budget: float, hang_seconds: float
) -> Rejections:
    device_free = threading.Lock()  # Each run needs as much memory as the call.
    deadline = cache(lambda: time.monotonic() + budget)  # From when the workers are free.

    def attempt(worker: Worker, job: Job) -> str | None:
        if failure := worker.ask(job._replace(values=None), deadline() - time.monotonic()):
            return OVER_BUDGET if failure == TIMED_OUT else failure
        with device_free:
            return worker.ask(job, hang_seconds)

    attempts = POOL.map(attempt, jobs, _MOST_WORKERS)
    failures = Progress(
        attempts, label, len(jobs), leave=False, delay=1, disable=BACKGROUND.is_here()
    )
    return {index: why for index, why in enumerate(failures, 1) if why}
