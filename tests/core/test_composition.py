"""A backend that lacks an op's kernel runs its composition, and nothing leaves the backend."""

import pytest
import torch

import tileops
from tileops import functional
from tileops_conformance.memory import poisoned_allocations
from tileops_conformance.trial import Trial
from tileops_core.cases import Check
from tileops_core.plan import record_calls
from tileops_core.registry import registry
from tileops_core.specs import SPECS

X = torch.ones(2, 8)


def trials(op):
    for case in SPECS[op].cases():
        plain = case.kind in ("basic", "no_keys", "views") and not case.name.startswith("fp8")
        if plain and Check.VALUES in case.checks and not case.hardware:
            trial = Trial(SPECS[op], case, case.dtypes[0], torch.device("cpu"))
            yield pytest.param(trial, id=trial.id)


@pytest.mark.slow
@pytest.mark.parametrize("trial", [*trials("add_rms_norm"), *trials("moe")])
def test_a_composition_of_tile_programs_conforms(trial, add_backend):
    op = trial.spec.name
    whole = registry().require("interpreter")
    add_backend("partial", {**whole.kernels, op: []}, target_of=whole.target_of)
    given = trial.arguments()
    with tileops.use_backend("partial"), record_calls() as served, poisoned_allocations():
        found = trial.run(given)
    trial.assert_outputs(given, found)
    assert [*served] == [(op, "partial", "composition")]


def test_explain_lists_the_parts_and_a_kernel_goes_first(add_backend, right_kernel):
    kernels = {op: [right_kernel(op, f"my_{op}")] for op in ("add", "rms_norm", "add_rms_norm")}
    kernels["add_rms_norm"][0].arguments = ("x", "residual")
    add_backend("partial", kernels)
    tileops.set_backend("partial", fallback="reference")
    assert tileops.explain(functional.add_rms_norm, X, X, None).kernel == "my_add_rms_norm"
    assert str(tileops.explain(functional.add_rms_norm, X, X, X[0])).splitlines()[1:] == [
        "backend   partial",
        "kernel    composition",
        "declined  my_add_rms_norm: it does not take weight",
        "part      add on my_add",
        "part      rms_norm on my_rms_norm",
    ]
    out, total = functional.add_rms_norm(X, 2 * X, 5 * X[0], eps=16.0)
    torch.testing.assert_close((out, total), (3 * X, 3 * X))


def test_each_part_sees_the_callers_layout_and_wish_for_equal_bits(add_backend, right_kernel):
    calls = []
    norm = right_kernel("rms_norm", deterministic=False)
    add_backend("partial", {"add": [right_kernel("add", decline=calls.append)], "rms_norm": [norm]})
    tileops.set_backend("partial")
    functional.add_rms_norm(torch.ones(17)[1:].view(8, 2).T, X, None)
    assert calls[0].device == X.device
    assert [meta[1:] for meta in calls[0].tensors.values()] == [
        ((1, 2), torch.float32, False),
        ((8, 1), torch.float32, True),
    ]
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(tileops.UnsupportedError, match=r"needs rms_norm, and .* same bits"):
            functional.add_rms_norm(X, X, None)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_missing_part_is_named(add_backend, right_kernel):
    add_backend("partial", {"rms_norm": [right_kernel("rms_norm")]})
    tileops.set_backend("partial")
    with pytest.raises(tileops.UnsupportedError, match="needs add, and it has no add kernel"):
        functional.add_rms_norm(X, X, None)
