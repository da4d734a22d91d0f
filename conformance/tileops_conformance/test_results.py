"""Eager calls give the right outputs and gradients."""

import pytest

from tileops_conformance.memory import (
    nothing_kept,
    poisoned_allocations,
    unchanged,
)
from tileops_conformance.trial import Trial
from tileops_core.cases import Check
from tileops_core.dispatch import OPERATORS
from tileops_core.plan import Plan


@pytest.mark.tileops_check(Check.VALUES)
def test_values(trial: Trial) -> None:
    arguments = trial.arguments()
    if trial.case.kind == "huge":
        # float64 has no room for the whole, and a 32-bit offset goes wrong at the end.
        whole = dict(zip(trial.spec.outputs, trial.run(arguments), strict=True))
        described = trial.spec.validate(*trial.spec.split(arguments))
        for smaller, places in trial.excerpts(arguments, 2):
            parts = [
                out[places[name]].contiguous(memory_format=like.memory_format)
                for (name, out), like in zip(whole.items(), described, strict=True)
            ]
            trial.assert_outputs(smaller, parts)
        return
    with unchanged(arguments):
        outputs = trial.run(arguments)
    trial.assert_outputs(arguments, outputs)
    trial.assert_known(arguments, outputs)


@pytest.mark.tileops_check(Check.GRADIENTS)
def test_gradients(trial: Trial) -> None:
    arguments = trial.arguments()
    random = trial.upstream(arguments)
    of_a_sum = {n: g if g is None else g.new_ones(()).expand_as(g) for n, g in random.items()}
    for upstream in (random,) if trial.case.constant_sum else (random, of_a_sum):
        incoming = {f"d{name}": grad for name, grad in upstream.items()}
        with unchanged(arguments | incoming), poisoned_allocations():
            found = trial.gradients(trial.run, arguments, upstream)
        trial.assert_gradients(arguments, upstream, found)


@pytest.mark.tileops_check(Check.IN_PLACE)
def test_in_place(trial: Trial) -> None:
    arguments = trial.arguments()
    expected = trial.reference(arguments)
    versions = {name: arguments[name]._version for name in trial.spec.mutates}
    with unchanged({name: x for name, x in arguments.items() if name not in versions}):
        OPERATORS[trial.spec.name](*trial.spec.split(arguments))
    trial.assert_in_place(expected, arguments)
    for name, version in versions.items():
        assert arguments[name]._version > version, f"autograd was not told that {name} changed"


@pytest.mark.tileops_check(Check.CONFIGS)
def test_configs(trial: Trial) -> None:
    arguments = trial.arguments()
    chosen = trial.route(arguments)
    for config in chosen.require_kernel().configs(chosen.call):
        results = trial.run_guarded(arguments, chosen, config)
        trial.assert_outputs(arguments, results, f"with {config}, ")


@pytest.mark.tileops_check(Check.TRACING)
def test_plan_memory(trial: Trial) -> None:
    """A launcher outlives its call, and memory from a CUDA graph's pool may not."""
    arguments = trial.expendable(trial.arguments())
    with nothing_kept():
        plan = Plan(trial.spec, trial.route(arguments))
        plan.run(trial.spec.split(arguments)[0])
