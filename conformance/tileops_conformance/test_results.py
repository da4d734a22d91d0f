"""Eager calls give the right outputs and gradients."""

import pytest

from tileops_conformance.memory import poisoned_allocations, unchanged
from tileops_conformance.trial import Trial, gradients
from tileops_core.cases import Check
from tileops_core.plan import Plan
from tileops_core.routing import describe_call, route
from tileops_core.selection import current_selection


@pytest.mark.tileops_check(Check.VALUES)
def test_values(trial: Trial) -> None:
    arguments = trial.arguments()
    if trial.case.kind == "huge":
        # float64 has no room for the whole, and a 32-bit offset goes wrong at the end.
        outputs = trial.run(arguments)
        for end in (slice(2), slice(-2, None)):
            trial.assert_outputs(trial.select(arguments, end), [out[end] for out in outputs])
        return
    with unchanged(arguments):
        outputs = trial.run(arguments)
    trial.assert_outputs(arguments, outputs)
    trial.assert_known(arguments, outputs)


@pytest.mark.tileops_check(Check.GRADIENTS)
def test_gradients(trial: Trial) -> None:
    arguments = trial.arguments()
    random = trial.upstream(arguments)
    of_a_sum = [grad.new_ones(()).expand_as(grad) for grad in random]
    for upstream in (random, of_a_sum):
        incoming = dict(zip((f"d{name}" for name in trial.spec.outputs), upstream, strict=True))
        with unchanged(arguments | incoming), poisoned_allocations():
            found = gradients(trial.run, arguments, upstream)
        trial.assert_gradients(arguments, upstream, found)


@pytest.mark.tileops_check(Check.CONFIGS)
def test_configs(trial: Trial) -> None:
    arguments = trial.arguments()
    tensors, options = trial.spec.split(arguments)
    chosen = route(trial.spec, describe_call(trial.spec, tensors, options), current_selection())
    for config in chosen.require_kernel().configs(chosen.call):
        with unchanged(arguments), poisoned_allocations():
            outputs = Plan(trial.spec, chosen, config)(tensors)
        trial.assert_outputs(arguments, outputs, f"with {config}, ")


@pytest.mark.tileops_check(Check.VALUE_CHECK)
def test_value_check(trial: Trial, monkeypatch: pytest.MonkeyPatch) -> None:
    with monkeypatch.context() as patch:
        patch.setenv("TILEOPS_CHECK", "1")
        with pytest.raises(ValueError, match="|".join(trial.spec.checked)):
            trial.run(trial.arguments())
