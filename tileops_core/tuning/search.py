"""Tune one call: try the candidates in other processes, then check and time them in this one."""

import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from tileops_core.plan import Plan
from tileops_core.plugin import Config
from tileops_core.routing import Route
from tileops_core.spec import Spec, Tensors
from tileops_core.timing import device_seconds
from tileops_core.tuning.agreement import agree, is_telling, rounding_of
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
_MOST_REPEATS = 20
# Each holds a context on the device, beside the user's model. Most candidates share programs.
_MOST_WORKERS = 3


@torch.no_grad()
def search(
    spec: Spec, route: Route, tensors: Tensors, configs: Sequence[Config], budget: float
) -> Tuning | None:
    """None if these tensors cannot tell a right candidate from a wrong one, or there is no room."""
    try:
        return _Search(spec, route, tensors, configs).run(budget)
    except torch.OutOfMemoryError:
        warnings.warn(f"there is too little free memory to tune {spec.name}", stacklevel=1)
        return None


class _Search:
    def __init__(
        self, spec: Spec, route: Route, tensors: Tensors, configs: Sequence[Config]
    ) -> None:
        self._spec, self._route, self._configs = spec, route, configs
        self._call, self._problem = route.call, Problem.of(route)
        named = zip(spec.tensor_names, tensors, strict=True)
        self._inputs = {name: tensor.detach() for name, tensor in named if tensor is not None}
        self._plans = {0: Plan(spec, route, configs[0])}
        self._rejected: dict[int, str] = {}

    def run(self, budget: float) -> Tuning | None:
        start = time.monotonic()
        right = self._results(0)
        if not any(map(is_telling, right)):
            return None
        run_seconds = time.monotonic() - start
        self._try_elsewhere(start + budget, max(HANG_SECONDS, 10 * run_seconds))
        for index in range(1, len(self._configs)):
            if index not in self._rejected and (reason := self._check(index, right)):
                self._rejected[index] = reason
        del right
        return self._tuning(self._time(run_seconds))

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

    def _try_elsewhere(self, deadline: float, hang_seconds: float) -> None:
        values = {
            name: tensor.to("cpu", copy=True)
            for name, tensor in self._inputs.items()
            if name in self._spec.checked
        }
        device_free = threading.Lock()  # Each run needs as much memory as the call.

        def attempt(worker: Worker, config: Config) -> str | None:
            job = Job(self._problem.backend, self._problem.kernel, self._call, dict(config))
            if failure := worker.ask(job, deadline - time.monotonic()):
                return OVER_BUDGET if failure == TIMED_OUT else failure
            with device_free:
                return worker.ask(job._replace(values=values), hang_seconds)

        candidates = self._configs[1:]
        label = f"tuning {self._problem.op} on {self._problem.kernel}"
        attempts = POOL.map(attempt, candidates, _MOST_WORKERS)
        failures = Progress(attempts, label, len(candidates), leave=False, delay=1)
        self._rejected |= {index: why for index, why in enumerate(failures, 1) if why}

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
        repeats = max(3, min(int(_TIMING_SECONDS / run_seconds), _MOST_REPEATS))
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
