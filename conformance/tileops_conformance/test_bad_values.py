"""A length or an index out of range is an error, and never a stray access."""

import subprocess
import sys

import pytest

from tileops_conformance.memory import guarded, unchanged
from tileops_conformance.trial import Named, Trial
from tileops_core.bounds import out_of_range
from tileops_core.cases import Check
from tileops_core.plan import Plan
from tileops_core.selection import current_selection

_TIMEOUT_SECONDS = 900


@pytest.mark.tileops_check(Check.VALUE_CHECK)
def test_value_check(trial: Trial, monkeypatch: pytest.MonkeyPatch) -> None:
    with monkeypatch.context() as patch:
        patch.setenv("TILEOPS_CHECK", "1")
        with pytest.raises(ValueError, match="|".join(trial.spec.checked)):
            trial.run(trial.arguments())


@pytest.mark.tileops_check(Check.BOUNDS)
def test_bounds(trial: Trial) -> None:
    arguments = trial.arguments()
    kernel = trial.route(arguments).require_kernel()
    bounds = trial.spec.bounds(**trial.spec.named(*trial.spec.split(arguments)))
    culprits = [b.name for b in bounds if b.values is not None and b.violated().any()]
    assert culprits, "a faulty case, whose values are all in range"
    on_host = trial.device.type == "cpu"
    if not on_host and (trial.hardware.has.assertions or kernel.asserts_bounds):
        _assert_names(trial, culprits, _output_of_a_new_process(trial))
        return
    with unchanged(arguments), pytest.raises(ValueError, match="|".join(culprits)):
        trial.run(arguments)
    if kernel.asserts_bounds:  # A simulator shows what the kernel would do on its device.
        with pytest.raises(RuntimeError) as failure:
            _launch_unchecked(trial, arguments)
        _assert_names(trial, culprits, str(failure.value))
    else:
        _launch_unchecked(trial, arguments)


@pytest.mark.tileops_check(Check.CONTAINMENT)
def test_containment(trial: Trial) -> None:
    """The values are unspecified, but the call must end, with no fault and no stray write."""
    _launch_unchecked(trial, trial.arguments())


def _launch_unchecked(trial: Trial, arguments: Named) -> None:
    given, route = trial.expendable(arguments), trial.route(arguments)
    plan = Plan(trial.spec, route)
    with unchanged(arguments), guarded(route.call) as outputs:
        plan.launch(*trial.spec.split(given)[0], *outputs)


def _output_of_a_new_process(trial: Trial) -> str:
    """A failed assertion leaves the device unusable for the rest of its process."""
    module, backend = "tileops_conformance.single_call", current_selection()[0]
    command = [sys.executable, "-m", module, backend, trial.spec.name, trial.id]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    assert done.returncode != 0, "the call gave a result, and no error"
    assert "illegal" not in done.stderr, done.stderr
    return done.stdout + done.stderr


def _assert_names(trial: Trial, culprits: list[str], text: str) -> None:
    messages = [out_of_range(trial.spec.name, name) for name in culprits]
    assert any(message in text for message in messages), f"no {messages} in:\n{text[-4000:]}"
