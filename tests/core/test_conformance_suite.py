"""The suite fails backends that are wrong, and accounts for what it could not run."""

import json
import os
import pkgutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

import tileops
import tileops_conformance
from tileops.backend import Kernel, Program
from tileops_conformance import target
from tileops_conformance.trial import Trial
from tileops_core import disk_cache
from tileops_core.cases import Case
from tileops_core.reference import ReferenceKernel
from tileops_core.registry import Registry
from tileops_core.specs import SPECS
from tileops_portable.rows.norm import RMSNorm

SETTINGS = Path(tileops_conformance.__file__).with_name("pytest.ini")
OWN_DISTRIBUTIONS = [f"tileops-{name}" for name in ("portable", "cuda", "hip", "ascend")]


class Faulty(Kernel):
    """`fault(right, *tensors)` is the launcher, where `right` is the correct one."""

    name = "faulty"
    deterministic = True

    def __init__(self, op, fault, configs=({},)):
        self._right = ReferenceKernel(SPECS[op])
        self.arguments = self._right.arguments
        self._fault = fault
        self._configs = configs

    def configs(self, call):
        return self._configs

    def launcher(self, call, config):
        right = self._right.launcher(call, config)
        if config.get("sound"):
            return right
        return lambda *tensors: self._fault(right, *tensors)


@pytest.fixture
def run_suite(tmp_path):
    def run(backend, op, keywords):
        path = tmp_path / "results.json"
        options = ["--backend", backend, "--op", op, "--json", str(path), "-k", keywords]
        status = pytest.main(
            [
                "-c",
                str(SETTINGS),
                "-p",
                "tileops_conformance.plugin",
                "--pyargs",
                "tileops_conformance",
                *options,
            ]
        )
        return status, json.loads(path.read_text()) if path.exists() else None

    return run


def one_key_too_many(right, q, k, v, *rest):
    # A copy of the last key moves every query's position on by one.
    k, v = (torch.cat([t, t[:, -1:]], 1) for t in (k, v))
    right(q, k, v, *rest)


def unwritten_tail(right, *tensors):
    *inputs, out = tensors
    whole = torch.zeros_like(out)
    right(*inputs, whole)
    out.view(-1)[:-1] = whole.view(-1)[:-1]


def accumulates_into_workspace(right, *tensors):
    right(*tensors)
    tensors[-1].add_(torch.empty(1))


def changes_input(right, x, weight, out):
    right(x, weight, out)
    x.data[-1, -1] = 0


def writes_beside_input(right, x, weight, out):
    right(x, weight, out)
    x.data.as_strided((1,), (1,), 0).zero_()


def one_percent_large(right, *tensors):
    right(*tensors)
    tensors[-1].mul_(1.01)


def ignores_strides(right, x, weight, out):
    right(x.as_strided(x.shape, out.stride()), weight, out)


def rounds_through_bfloat16(right, *tensors):
    right(*tensors)
    tensors[-1].copy_(tensors[-1].bfloat16())


def masks_scores_only(right, q, k, v, *rest):
    right(q, k, v, *rest)
    rest[-2].add_(0 * v.sum(1, keepdim=True)[:, :, :1])


def nan_without_keys(right, *tensors):
    right(*tensors)
    out, lse = tensors[-2:]
    out[lse.mT.isinf()] = torch.nan


def hides_nan(right, *tensors):
    right(*tensors)
    tensors[-1].nan_to_num_()


def varies(right, *tensors):
    right(*tensors)
    tensors[-1].mul_(1 + 2e-3 * torch.rand(tensors[-1].shape))


def depends_on_batch(right, *tensors):
    right(*tensors)
    tensors[-1].add_(1e-6 * len(tensors[0]))


def writes_past_the_end(right, *tensors):
    out = tensors[-1]
    out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()


def compiles_every_call(right, *tensors):
    right(*tensors)
    disk_cache._events["compiles"] += 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "fault", "keywords", "complaint"),
    [
        ("attention", one_key_too_many, "values and causal_257x385", "out: the"),
        ("attention", masks_scores_only, "past_kv_len", "got nan"),
        ("attention", nan_without_keys, "values and causal_5x2", "got nan for 0"),
        ("attention", rounds_through_bfloat16, "count_keys_causal", "lse: the"),
        ("attention", depends_on_batch, "invariance and paged_decode_600", "other bits alone"),
        ("gemm", unwritten_tail, "129x257x64", "1 of [129, 257]"),
        ("gemm", accumulates_into_workspace, "2x8x8", "got nan"),
        ("gemm", rounds_through_bfloat16, "float32_sums", "the known part"),
        ("gemm", varies, "split_k", "other bits in run"),
        ("gemm", compiles_every_call, "compile_storm and not full", "more kernels"),
        ("grouped_gemm_backward", writes_past_the_end, "containment", "past the end of out"),
        ("rms_norm", one_percent_large, "test_generated and not storm", "To make that call"),
        ("rms_norm", compiles_every_call, "option_storm", "values of eps"),
        ("softmax", hides_nan, "nan_rows_narrow", "must be NaN"),
        ("rms_norm", one_percent_large, "values and 301x128", "error is"),
        ("rms_norm", changes_input, "values and large_eps", "the input x was changed"),
        ("rms_norm", writes_beside_input, "values and misaligned", "the input x was changed"),
        ("rms_norm", ignores_strides, "values and transposed", "out: the"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_wrong_kernel_fails(add_backend, run_suite, op, fault, keywords, complaint):
    add_backend("wrong", {op: [Faulty(op, fault)]})
    status, report = run_suite("wrong", op, keywords)
    assert status == pytest.ExitCode.TESTS_FAILED
    assert not report["conforms"]
    assert report["counts"]["failed"] == len(report["results"]) > 0
    assert all(complaint in result["reason"] for result in report["results"])


def test_a_program_for_each_value_fails_on_the_interpreter(add_backend, run_suite):
    class Baked(RMSNorm):
        def steps(self, config, step):
            super().steps(config, step)
            path, static = step.items[0].program
            step.launch(Program(path, (*static, ("eps", self.options["eps"]))))

    add_backend("baked", {"rms_norm": [Baked]}, extends="interpreter")
    _, report = run_suite("baked", "rms_norm", "option_storm")
    assert "5 values of eps build 4 more programs" in report["results"][0]["reason"]


def test_a_wrong_gradient_fails_only_the_gradient_test(add_backend, right_kernel, run_suite):
    def drops_last_row(right, grad, x, weight, dx, dweight):
        right(grad, x, weight, dx, dweight)
        right(grad[:-1], x[:-1], weight, dx[:-1], dweight)

    backward = Faulty("rms_norm_backward", drops_last_row)
    add_backend("wrong", {"rms_norm": [right_kernel("rms_norm")], "rms_norm_backward": [backward]})
    _, report = run_suite("wrong", "rms_norm", "301x128")
    gradient, value = report["results"]
    assert value["outcome"] == "passed"
    assert "the gradient of weight" in gradient["reason"]


def test_a_wrong_second_configuration_fails(add_backend, run_suite):
    kernel = Faulty("gemm", unwritten_tail, configs=[{"sound": True}, {"tile": 256}])
    add_backend("wrong", {"gemm": [kernel]})
    _, report = run_suite("wrong", "gemm", "configs or 2x8x8")
    assert (report["counts"]["passed"], report["counts"]["failed"]) == (1, 2)
    assert "with {'tile': 256}" in report["results"][0]["reason"]


def test_the_run_stops_when_a_fault_ruins_the_device(add_backend, run_suite, monkeypatch):
    def illegal_address():
        raise RuntimeError("an illegal memory access was encountered")

    def faults(right, *tensors):
        monkeypatch.setattr(torch.cpu, "synchronize", illegal_address)
        illegal_address()

    add_backend("wrong", {"gemm": [Faulty("gemm", faults)]})
    status, report = run_suite("wrong", "gemm", "ragged and values")
    assert (status, len(report["results"])) == (pytest.ExitCode.TESTS_FAILED, 1)


def test_a_huge_case_is_judged_at_its_ends(add_backend):
    def arguments(make):
        return {"x": make.randn(9, 128), "weight": make.randn(128)}

    case = Case("huge", "rows", arguments, batched=("x",))
    trial = Trial(SPECS["rms_norm"], case, torch.bfloat16, torch.device("cpu"))
    check = pkgutil.resolve_name("tileops_conformance.test_results:test_values")
    check(trial)
    add_backend("wrong", {"rms_norm": [Faulty("rms_norm", unwritten_tail)]})
    with tileops.use_backend("wrong"), pytest.raises(AssertionError, match="got nan"):
        check(trial)


@pytest.fixture
def picky(add_backend, right_kernel):
    def decline(call):
        return "one row is too few" if call.tensors["a"].shape[0] == 1 else None

    add_backend("picky", {"gemm": [right_kernel("gemm", decline=decline)]})


def test_a_third_partys_declines_are_counted(picky, run_suite, capsys):
    status, report = run_suite("picky", "gemm", "2x8x8 or -1x1x1 or 7857x111")
    assert status == pytest.ExitCode.OK
    assert report["counts"] == {"passed": 1, "failed": 0, "declined": 1, "not_run": 1}
    assert report["kernels"] == {"gemm: right": 1}
    assert (report["passed"], report["conforms"]) == (True, False)
    assert report["filter"] == {"ops": ["gemm"], "keywords": "2x8x8 or -1x1x1 or 7857x111"}
    assert "1 declined: right: one row is too few" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "outcome"), [("gemm-*-1x1x1-*", "declined"), ("rms*", "failed")]
)
def test_our_own_declines_must_be_listed(picky, run_suite, monkeypatch, pattern, outcome):
    monkeypatch.setitem(target.ALLOWED_DECLINES, "picky", {pattern: "a limit of the hardware"})
    status, report = run_suite("picky", "gemm", "2x8x8 or -1x1x1")
    assert [result["outcome"] for result in report["results"]] == [outcome, "passed"]
    assert (status == pytest.ExitCode.OK) == (outcome == "declined")


@pytest.mark.slow
@pytest.mark.parametrize(("offers", "outcome"), [(["rope"], "declined"), (["gemm"], "failed")])
def test_only_an_op_that_is_not_offered_may_be_absent(
    offers, outcome, add_backend, run_suite, monkeypatch
):
    add_backend("partial", {})
    monkeypatch.setitem(target.ALLOWED_DECLINES, "partial", {"offers": offers})
    _, report = run_suite("partial", "gemm", "2x8x8")
    assert [result["outcome"] for result in report["results"]] == [outcome]


def test_every_own_backend_is_held_to_the_list():
    own = [e for e in metadata.entry_points(group="tileops") if e.dist.name in OWN_DISTRIBUTIONS]
    assert set(Registry(own).backends) <= set(target.ALLOWED_DECLINES)


def test_empty_calls_alone_do_not_pass_a_backend(add_backend, run_suite):
    add_backend("hollow", {})
    status, report = run_suite("hollow", "gemm", "no_rows or 2x8x8")
    assert report["counts"] == {"passed": 2, "failed": 0, "declined": 1, "not_run": 0}
    assert status == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize(
    ("backend", "op", "message"),
    [
        ("absent", "gemm", "cannot run: no card"),
        ("typo", "gemm", "unknown backend 'typo'"),
        ("reference", "gem", "unknown op 'gem'"),
    ],
)
def test_a_bad_target_is_an_error(add_backend, run_suite, capsys, backend, op, message):
    add_backend("absent", probe=lambda: "no card")
    assert run_suite(backend, op, "") == (pytest.ExitCode.USAGE_ERROR, None)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_main_runs_under_xdist_whatever_the_directorys_settings(tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    monkeypatch.chdir(tmp_path)
    arguments = ["-n", "1", "-m", "ragged", "-k", "values and bfloat16 and 111"]
    assert tileops_conformance.main("reference", ["rms_norm"], "out/r.json", arguments) == 0
    report = json.loads((tmp_path / "out/r.json").read_text())
    assert report["format_version"] == 1
    assert report["versions"]["torch"] == torch.__version__
    assert report["counts"] == {"passed": 2, "failed": 0, "declined": 0, "not_run": 1}


def test_the_plugin_leaves_other_projects_alone(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser):\n    parser.addoption('--backend')\n"
    )
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test(pytestconfig):\n"
        "    assert 'tileops_conformance.plugin' in sys.modules and 'torch' not in sys.modules\n"
        "    assert pytestconfig.getoption('backend') == 'numpy'\n"
    )
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tileops_conformance.plugin",
        "--backend=numpy",
    ]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
