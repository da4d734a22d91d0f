"""Calls that ask for the same bits get them."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest
import torch

from tileops_conformance.memory import same_bits
from tileops_conformance.trial import Named, Trial, Upstream
from tileops_core.cases import Check

RUNS_ON_HARDWARE = 10
RUNS_ON_A_CPU = 3


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _results(trial: Trial, arguments: Named, upstream: Upstream) -> Named:
    """The outputs, and each input's gradient under the input's name."""
    found = dict(zip(trial.spec.outputs, trial.run(arguments), strict=True))
    used = any(grad is not None for grad in upstream.values())
    if used and trial.has_gradients():
        found |= trial.gradients(trial.run, arguments, upstream)
    return found


def _label(trial: Trial, name: str) -> str:
    return name if name in trial.spec.outputs else f"the gradient of {name}"


@pytest.mark.tileops_check(Check.REPEATABILITY)
def test_repeatability(trial: Trial) -> None:
    arguments = trial.arguments()

    def results() -> Named:
        with _deterministic_algorithms():
            return _results(trial, arguments, trial.upstream(arguments))

    first = results()
    trial.assert_outputs(arguments, [first[name] for name in trial.spec.outputs])
    for run in range(1, RUNS_ON_A_CPU if trial.device.type == "cpu" else RUNS_ON_HARDWARE):
        for name, again in results().items():
            assert same_bits(again, first[name]), (
                f"{_label(trial, name)} has other bits in run {run}"
            )


@pytest.mark.tileops_check(Check.BATCH_INVARIANCE)
def test_batch_invariance(trial: Trial) -> None:
    arguments = trial.arguments()
    upstream = trial.upstream(arguments)
    together = _results(trial, arguments, upstream)
    for smaller, places in trial.excerpts(arguments, 1):
        share = {n: grad if grad is None else grad[places[n]] for n, grad in upstream.items()}
        for name, alone in _results(trial, smaller, share).items():
            assert name not in places or same_bits(together[name][places[name]], alone), (
                f"{_label(trial, name)} has other bits alone than in a batch"
            )
