"""Count the programs that calls need: sizes and numbers must be run-time values."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import tileops
from tileops_conformance.judge import Failure, Judge
from tileops_conformance.trial import Named, Trial
from tileops_conformance.variation import Variation, cases_by_name
from tileops_core.cases import Check
from tileops_core.composition import Composition
from tileops_core.plan import Plan
from tileops_core.plugin import Call, Kernel
from tileops_core.routing import Route
from tileops_core.steps.recipe import RecipeKernel
from tileops_core.steps.steps import Program

MAX_LATER_PROGRAMS = 3
"""After the first call of a sweep."""


def programs_of(kernel: Kernel | None, call: Call) -> set[Program]:
    """Those that a kernel describes, which needs no compiler. A plain `Kernel` describes none."""
    if isinstance(kernel, Composition):
        return set().union(*(programs_of(part.kernel, part.call) for part in kernel.parts))
    if not isinstance(kernel, RecipeKernel):
        return set()
    return set(kernel.steps(call, kernel.configs(call)[0]).programs)


class Sweep:
    """Counts described programs, even where nothing compiles them, and else the cache's builds."""

    def __init__(self) -> None:
        self._programs: set[Program] = set()
        self._first: tuple[int, int] | None = None

    def note(self, route: Route) -> int:
        """How many programs the calls after the first have needed, this one included."""
        self._programs |= programs_of(route.kernel, route.call)
        info = tileops.cache_info()
        counts = len(self._programs), info.compiles + info.disk_hits
        self._first = self._first or counts
        return max(now - first for now, first in zip(counts, self._first, strict=True))


def option_storm(judge: Judge, starts: Iterable[tuple[Variation, Call]]) -> Failure | None:
    """Ten values of each option that is a float."""
    seen = set()
    for start, call in starts:
        for name, value in call.options.items():
            if isinstance(value, float) and name not in seen and name in start.source.parameters:
                seen.add(name)
                values = ({**start.options, name: step / 11} for step in range(1, 11))
                varied = (replace(start, options=options) for options in values)
                calls = (v.arguments(judge.device) for v in varied if v.is_valid())
                if failure := _storm(judge, calls, f"values of {name}"):
                    return failure
    return None


def size_storm(judge: Judge) -> Failure | None:
    for name, case in cases_by_name(judge.spec).items():
        if Check.COMPILE_STORM in case.checks and not case.hardware:
            calls = Trial(judge.spec, case, case.dtypes[0], judge.device).calls()
            if failure := _storm(judge, calls, f"calls of the case {name}"):
                return failure
    return None


def _storm(judge: Judge, calls: Iterator[Named], what: str) -> Failure | None:
    sweep = Sweep()
    for count, arguments in enumerate(calls, 1):
        if (route := judge.route(arguments)).kernel is None:
            continue
        judge.announce(Failure("storm", "", f"the {what}"))
        if not programs_of(route.kernel, route.call):
            Plan(judge.spec, route).run(judge.spec.split(arguments)[0])
        if (later := sweep.note(route)) > MAX_LATER_PROGRAMS:
            return Failure("storm", f"{count} {what} build {later} more programs than the first")
    return None
