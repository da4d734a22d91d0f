"""Stored results, charts and profiles, none of which needs a GPU."""

import json
import re
from dataclasses import asdict
from xml.etree import ElementTree

import pytest
import torch

from tileops.backend import Profile
from tileops.cli import _bench_profile, _charts, _common, main
from tileops.cli._bench_results import read_run
from tileops_core import benchmark
from tileops_core.cases import Workload
from tileops_core.reference import ReferenceKernel
from tileops_core.specs import SPECS
from tileops_core.tuning import store
from tileops_core.tuning.problem import Problem


def row(op, workload, **figures):
    return asdict(benchmark.Result(op, workload, "cuda", False, None, "peer", **figures))


CPU = torch.device("cpu")
TIMED = {"seconds": 1e-3, "flops": 4 * 10**11, "nbytes": 10**9, "bound": "compute"}
RUN = {
    "format": 1,
    "card": "Card <$1$> & co",
    "peaks": {"bytes_per_second": 2e12, "flops_per_second": 5e14},
    "results": [
        row("gemm", r"$\big$", **TIMED, ratio=1.25, best_peer="_peer"),
        row("gemm", "alone", **TIMED),
        row("rope", "broken", failure="ArithmeticError: wrong result"),
    ],
}


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "run.json"
    path.write_text(json.dumps(RUN))
    return path


def bench(*arguments):
    try:
        return main(["bench", *map(str, arguments)])
    except SystemExit as stop:
        return stop.code


def test_a_chart_shows_names_as_text_and_failures(stored, tmp_path):
    paths = [tmp_path / "a.svg", tmp_path / "b.SVG"]
    assert [bench("--from", stored, "--plot", path) for path in paths] == [1, 1]
    texts = {text.strip() for text in ElementTree.parse(paths[0]).getroot().itertext()}
    assert {"Card <$1$> & co: roofline", r"gemm $\big$", "1.25× _peer", "FAILED"} <= texts
    assert "for the 1 of 3 workloads with a peer" in texts
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_a_point_is_a_rate_at_an_intensity(stored):
    assert _charts.Roofline(read_run(stored)).points() == {"gemm": [(400, 400)] * 2}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("workload", "status"), [("alone", 0), ("broken", 1)])
def test_a_selection_may_leave_a_chart_empty(stored, tmp_path, capsys, workload, status):
    chart = tmp_path / "chart.png"
    assert bench("--from", stored, "--workload", workload, "--plot", chart) == status
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert f"{status} of 1 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not a file from `tileops bench --json`"),
        ("[]", "is not a file from"),
        ('{"format": 1}', "missing required field `peaks`"),
        (json.dumps(RUN | {"format": 2}), "has format 2"),
        (json.dumps(RUN | {"results": []}), "holds no result"),
        (
            json.dumps(RUN | {"results": [row("add", "w", ratio="fast")]}),
            "got `str` - at `$.results[0].ratio`",
        ),
    ],
)
def test_a_bad_stored_file_is_named(stored, capsys, content, message):
    stored.write_text(content)
    assert bench("--from", stored) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--plot absent/chart.png", "a folder that exists"),
        ("--plot chart.txt", "ends in .png"),
        ("--plot chart.png", "from the 'plot' extra"),
        ("--from absent.json", "cannot read absent.json"),
        ("--profile", "exactly one --op"),
        ("--profile --op add --json x.json", "takes no --from, --json"),
        ("--profile --op gemm --workload host --backend reference", "'reference' has no profile"),
    ],
)
def test_refusals_come_before_the_run(monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_common, "find_spec", lambda module: None)
    assert bench(*arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_any_backends_profile_is_shown(monkeypatch, capsys):
    first = Profile(name="first", source="the source", registers=40, shared_bytes=2048)
    second = Profile(name="second", source="the source", spilled_bytes=0, remarks=["slow loop"])
    monkeypatch.setattr(ReferenceKernel, "profile", lambda self, call, config: [first, second])
    assert bench("--backend", "reference", "--op", "gemm", "--workload", "host", "--profile") == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines.count("the source") == 1
    assert lines[-3:] == ["first 40 unknown 2,048", "second unknown 0 unknown", "second: slow loop"]


def test_a_profile_is_of_the_users_tuning(monkeypatch, tmp_path, capsys):
    def profile(self, call, config):
        return [Profile(name="f", source=f"tiles of {config['tile']}")]

    tunings = store.Tunings(tmp_path)
    monkeypatch.setattr(store, "user_tunings", lambda: tunings)
    monkeypatch.setattr(ReferenceKernel, "configs", lambda self, call: [{"tile": 8}, {"tile": 64}])
    monkeypatch.setattr(ReferenceKernel, "profile", profile)
    (job,) = [j for j in benchmark.select_jobs([SPECS["gemm"]], "reference") if j.workload.host]
    _bench_profile.show(job, CPU)
    tunings.add(store.Tuning(Problem.of(*_bench_profile.routes(job, CPU)), {"tile": 64}, True, []))
    _bench_profile.show(job, CPU)
    assert re.findall(r"tiles of (\d+)", capsys.readouterr().out) == ["8", "64"]


def test_a_backward_workloads_profile_is_of_its_backward_kernels():
    workload = Workload("w", lambda make: {"x": make.randn(4, 32)}, backward=True)
    job = benchmark.Job(SPECS["softmax"], workload, "reference")
    (found,) = _bench_profile.routes(job, CPU)
    assert found.call.op == "softmax_backward"
