"""Tuning changes no result beyond rounding, and finds fault with none of a kernel's candidates."""

import pytest

import tileops
from tileops_conformance.memory import unchanged
from tileops_conformance.trial import Trial
from tileops_core.cases import Check
from tileops_core.dispatch import OPERATORS
from tileops_core.tuning import search


@pytest.mark.tileops_check(Check.CONFIGS)
@pytest.mark.filterwarnings("error:tuning .* left out")
def test_tuning(trial: Trial, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(search, "MOST_REPEATS", 1)  # Any winner must be right.
    arguments = trial.arguments()
    try:
        with unchanged(arguments), tileops.autotune(budget=900):
            outputs = trial.run(arguments)
    finally:
        OPERATORS[trial.spec.name].plans.clear()  # Other tests judge the defaults.
    trial.assert_outputs(arguments, outputs)
