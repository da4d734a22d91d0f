"""Which backend and kernel a call reaches."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tileops
from tileops.functional import attention, gemm, rms_norm
from tileops_core import dispatch, plans
from tileops_core.plan import record_calls

X = torch.ones(2, 8)


def backend_of(call=lambda: rms_norm(X)):
    with record_calls() as served:
        call()
    (backend,) = {entry.backend for entry in served}
    return backend


def test_auto_takes_the_reference_on_a_cpu(add_backend):
    add_backend("opted_out")
    add_backend("unavailable", auto=True, probe=lambda: "no card")
    add_backend("elsewhere", auto=True, device_type="xpu")
    assert (tileops.get_backend(), backend_of()) == ("auto", "reference")


def test_auto_takes_a_third_partys_backend(add_backend):
    add_backend("theirs", auto=True)
    assert backend_of() == "theirs"


def test_a_tie_names_both(add_backend):
    add_backend("first", auto=True)
    add_backend("second", auto=True)
    with pytest.raises(ValueError, match="'first' and 'second'"):
        rms_norm(X)


def test_an_alias_gives_the_canonical_name(add_backend):
    add_backend("long", aliases=("short",))
    tileops.set_backend(" Short")
    assert tileops.get_backend() == backend_of() == "long"


def test_a_failed_choice_keeps_the_active_backend(add_backend):
    add_backend("working")
    add_backend("absent", probe=lambda: "plug the card in")
    tileops.set_backend("working")
    with pytest.raises(tileops.BackendUnavailableError, match="plug the card in"):
        tileops.set_backend("absent")
    with pytest.raises(ValueError, match=r"unknown backend 'typo'.*reference.*working"):
        tileops.set_backend("reference", fallback="typo")
    with pytest.raises(TypeError, match="must be a str"), tileops.use_backend(None):
        pass
    assert backend_of() == "working"


def test_use_backend_nests_and_unwinds(add_backend):
    add_backend("outer")
    add_backend("inner")
    with tileops.use_backend("outer"):
        with pytest.raises(KeyError), tileops.use_backend("inner"):
            raise KeyError(backend_of())
        assert backend_of() == "outer"
    assert backend_of() == "reference"


def test_set_backend_reaches_other_threads_and_use_backend_does_not(add_backend):
    add_backend("process")
    add_backend("thread")
    tileops.set_backend("process")
    with tileops.use_backend("thread"), ThreadPoolExecutor(1) as pool:
        assert (backend_of(), pool.submit(backend_of).result()) == ("thread", "process")


def test_the_variable_is_read_lazily_and_no_compiler_is_imported():
    script = (
        "import sys, pytest, tileops\n"
        "with pytest.raises(ValueError, match=\"unknown backend 'typo'\"):\n"
        "    tileops.get_backend()\n"
        "assert tileops.list_backends()\n"
        "assert not {'tilelang', 'tvm', 'transformers', 'torch._dynamo'} & set(sys.modules)\n"
    )
    environment = {**os.environ, "TILEOPS_BACKEND": "Typo"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_tensors_on_another_device_are_refused(add_backend):
    add_backend("card", device_type="xpu")
    with tileops.use_backend("card"), pytest.raises(ValueError, match=r"xpu device, got .* cpu"):
        rms_norm(X)


def test_nothing_falls_back_unasked(add_backend, right_kernel):
    kernels = [right_kernel("gemm", name, decline=lambda _, n=name: f"not {n}") for name in "ab"]
    add_backend("fussy", {"gemm": kernels})
    tileops.set_backend("fussy")
    with pytest.raises(tileops.UnsupportedError, match=r'(?s)a: not a.*b: not b.*fallback="ref'):
        gemm(X, X)


def test_a_fallback_warns_once_per_op(add_backend):
    add_backend("hollow", {})
    tileops.set_backend("hollow", fallback="reference")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert backend_of(lambda: [rms_norm(X), rms_norm(X[:1]), gemm(X, X)]) == "reference"
    assert [str(warning.message).split()[0] for warning in caught] == ["rms_norm", "gemm"]


def test_empty_calls_reach_no_kernel(add_backend):
    add_backend("hollow", {})
    with tileops.use_backend("hollow"):
        assert gemm(X[:, :0], X[:, :0]).tolist() == [[0, 0], [0, 0]]


def test_a_kernel_gets_the_tensors_it_names_in_its_order(add_backend, right_kernel):
    def launcher(call, config):
        return lambda b, a, out: out.copy_(a @ b.T)

    add_backend("plain", {"gemm": [right_kernel("gemm", arguments=("b", "a"), launcher=launcher)]})
    tileops.set_backend("plain")
    assert gemm(X, torch.full((3, 8), 2.0)).tolist() == [[16] * 3] * 2
    with pytest.raises(tileops.UnsupportedError, match="does not take bias, activation"):
        gemm(X, X, torch.ones(2), activation="relu")


def test_determinism_passes_over_kernels_that_do_not_promise_it(add_backend, right_kernel):
    kernels = [right_kernel("attention", "racy", deterministic=False), right_kernel("attention")]
    add_backend("both", {"attention": kernels})
    tileops.set_backend("both")
    q = torch.ones(1, 2, 1, 8)
    with record_calls() as served:
        attention(q, q, q)
        attention(q, q, q, deterministic=True)
        torch.use_deterministic_algorithms(True)
        try:
            attention(q, q, q)
        finally:
            torch.use_deterministic_algorithms(False)
    assert {entry.kernel: count for entry, count in served.items()} == {"racy": 1, "right": 2}


def test_explain_names_the_route_and_runs_nothing(add_backend, right_kernel):
    def launcher(call, config):
        pytest.fail("explain built a launcher")

    kernels = [
        right_kernel("gemm", "narrow", arguments=("a", "b"), launcher=launcher),
        right_kernel(
            "gemm",
            "wide",
            decline=lambda call: None if "bias" not in call.tensors else "no",
            launcher=launcher,
        ),
    ]
    add_backend("two", {"gemm": kernels})
    tileops.set_backend("two")
    assert tileops.explain(gemm, X, X).kernel == "narrow"
    assert tileops.explain(gemm, X, X, torch.ones(2)).kernel is None
    assert str(tileops.explain(tileops.ops.GemmOp(trans_a=True, trans_b=False), X, X)).split(
        "\n"
    ) == [
        "op        gemm",
        "backend   two",
        "kernel    wide",
        "declined  narrow: it does not take trans_a, trans_b",
    ]
    with pytest.raises(TypeError, match=r"function of tileops\.functional"):
        tileops.explain(torch.matmul, X, X)


def test_only_equal_metadata_shares_a_launcher(add_backend, right_kernel):
    calls = []

    def launcher(call, config):
        calls.append(call)
        return lambda *tensors: None

    add_backend("counting", {"rms_norm": [right_kernel("rms_norm", launcher=launcher)]})
    tileops.set_backend("counting")
    for x in (X, X + 1, X.T.contiguous().T, X.double(), torch.ones(17)[1:].view(2, 8)):
        rms_norm(x)
    assert [tuple(call.tensors["x"])[1:] for call in calls] == [
        ((8, 1), torch.float32, True),
        ((1, 2), torch.float32, True),
        ((8, 1), torch.float64, True),
        ((8, 1), torch.float32, False),
    ]


def test_a_full_table_of_plans_loses_only_its_oldest(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 4)
    dispatch.OPERATORS["rms_norm"].plans.clear()
    for rows in range(1, 20):
        rms_norm(torch.ones(rows, 8))
        kept = [key[0][1][0][0] for key in dispatch.OPERATORS["rms_norm"].plans]
        assert kept == [*range(1, rows + 1)][-4:]
