"""Calls that no case lists, drawn from a seed."""

import math
from contextlib import suppress

import pytest

from tileops_conformance import generated, storms
from tileops_conformance.judge import Judge
from tileops_conformance.trial import Trial
from tileops_conformance.variation import NotCalledError, Variation
from tileops_core.routing import Route, has_data, route
from tileops_core.selection import current_selection
from tileops_core.steps.steps import Program

_FEW = 3


@pytest.fixture
def judge(trial: Trial) -> Judge:
    return Judge(trial.spec, trial.device, lambda c: route(trial.spec, c, current_selection()))


@pytest.mark.tileops_check(None)
def test_generated(trial: Trial, judge: Judge, pytestconfig: pytest.Config) -> None:
    """By default they are few, and need no program that the op's own cases do not."""
    names = ("calls", "programs", "seed")
    count, extra, seed = (pytestconfig.getoption(f"tileops_{name}") for name in names)
    routes, starts = [found for _, found in _small_cases(judge)], generated.starts_of(trial.spec)
    for start in starts[:_FEW]:  # A backward op's are cases of its forward's gradients.
        with suppress(NotCalledError):
            routes.append(judge.route(start.arguments(trial.device)))
    known: set[Program] = set().union(*(storms.programs_of(r.kernel, r.call) for r in routes))
    limit = math.inf if count and extra is None else len(known) + (extra or 0)

    def affordable(found: Route) -> bool:
        programs = storms.programs_of(found.kernel, found.call)
        if fits := len(known | programs) <= limit:
            known.update(programs)
        return fits

    judge.search(starts, count or _FEW, seed, affordable)
    if judge.failure:
        pytest.fail(str(judge.failure), pytrace=False)
    if not judge.served:
        pytest.skip("no kernel took a generated call")


@pytest.mark.tileops_check(None)
def test_option_storm(trial: Trial, judge: Judge) -> None:
    served = [(start, found.call) for start, found in _small_cases(judge) if found.kernel]
    if failure := storms.option_storm(judge, served):
        pytest.fail(str(failure), pytrace=False)


def _small_cases(judge: Judge) -> list[tuple[Variation, Route]]:
    """If none reaches a kernel, the test is declined."""
    starts = (start for start in judge.fixed() if not start.base.hardware)
    routed = [(start, judge.route(start.arguments(judge.device))) for start in starts]
    with_data = [found for _, found in routed if has_data(found.call)]
    if with_data and not any(found.kernel for found in with_data):
        with_data[0].require_kernel()
    return routed
