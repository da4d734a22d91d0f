"""Calls that ask for the same bits get them."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest
import torch

from tileops_conformance.memory import same_bits
from tileops_conformance.trial import Named, Trial, gradients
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


@pytest.mark.tileops_check(Check.REPEATABILITY)
def test_repeatability(trial: Trial) -> None:
    arguments = trial.arguments()

    def results() -> Named:
        with _deterministic_algorithms():
            found = dict(zip(trial.spec.outputs, trial.run(arguments), strict=True))
            if trial.spec.gradients is not None:
                grads = gradients(trial.run, arguments, trial.upstream(arguments))
                found |= {f"the gradient of {name}": grad for name, grad in grads.items()}
        return found

    first = results()
    trial.assert_outputs(arguments, [first[name] for name in trial.spec.outputs])
    for run in range(1, RUNS_ON_A_CPU if trial.device.type == "cpu" else RUNS_ON_HARDWARE):
        for name, again in results().items():
            assert same_bits(again, first[name]), f"{name} has other bits in run {run}"


@pytest.mark.tileops_check(Check.BATCH_INVARIANCE)
def test_batch_invariance(trial: Trial) -> None:
    arguments = trial.arguments()
    together = trial.run(arguments)
    for entry in (slice(1), slice(-1, None)):
        alone = trial.run(trial.select(arguments, entry))
        for name, whole, part in zip(trial.spec.outputs, together, alone, strict=True):
            assert same_bits(whole[entry], part), f"{name} has other bits alone than in a batch"
