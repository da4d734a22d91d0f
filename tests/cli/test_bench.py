"""The benchmark's selection, checks and arithmetic, on the CPU under a made-up clock."""

import json
from dataclasses import replace

import pytest
import torch

from tileops import functional
from tileops.cli import main
from tileops_core import benchmark, timing
from tileops_core.cases import Workload
from tileops_core.specs import SPECS
from tileops_core.specs.latent.inputs import causal_indexer

SECONDS = {"TileOPs": 2e-6, "fast": 1e-6, "slow": 8e-6, "wrong": 1e-9}
PEAKS = benchmark.Peaks(bytes_per_second=4e9, flops_per_second=1e12)


def operands(make):
    return {"a": make.randn(8, 32), "b": make.randn(16, 32)}


def product(a, b):
    return a @ b.T


def broken(a, b):
    raise RuntimeError("no such library")


@pytest.fixture
def bench(monkeypatch, tmp_path):
    def clock(contenders, *args, **kwargs):
        return {name: SECONDS[name] for name in contenders}

    def run(*workloads):
        monkeypatch.setattr(SPECS["gemm"], "workloads", lambda: workloads)
        path = tmp_path / "results.json"
        status = main(["bench", "--backend", "reference", "--op", "gemm", "--json", str(path)])
        return status, json.loads(path.read_text())

    monkeypatch.setattr(timing, "device_seconds", clock)
    monkeypatch.setattr(timing, "host_seconds", clock)
    monkeypatch.setattr(benchmark, "measure_peaks", lambda device: PEAKS)
    return run


def test_ratio_floor_rate_and_roofline(bench, capsys, monkeypatch):
    monkeypatch.setenv("TILEOPS_COMMIT", "abc123")
    peers = {"slow": product, "fast": product}
    status, found = bench(
        Workload("missed", operands, peers, floor=0.6, backend="reference"),
        Workload("met", operands, peers, floor=0.5, backend="reference", host=True),
    )
    missed, met = found["results"]
    assert (status, found["format"], found["commit"]) == (0, 1, "abc123")
    assert found["versions"]["torch"] == torch.__version__
    assert (missed["best_peer"], missed["ratio"], missed["floor_met"]) == ("fast", 0.5, False)
    assert (missed["flops"], missed["nbytes"], missed["bound"]) == (8192, 1792, "memory")
    assert missed["roofline_share"] == pytest.approx(0.224)
    assert missed["kernels"] == ["reference"]
    assert (met["floor_met"], met["roofline_share"]) == (True, None)
    printed = capsys.readouterr().out
    assert "0.60× MISSED" in printed and "1 of 2 floors met" in printed


def test_bad_peers_are_reported_and_not_compared(bench, capsys):
    peers = {"absent": broken, "wrong": lambda a, b: -product(a, b), "slow": product}
    status, found = bench(Workload("w", operands, peers, floor=0.9))
    (result,) = found["results"]
    assert (status, result["ratio"]) == (0, 4)
    assert result["floor"] is None  # It was set for another backend.
    assert "wrong result" in result["peer_failures"]["wrong"]
    assert "peer absent failed: RuntimeError: no such library" in capsys.readouterr().out


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_wrong_result_fails_its_row_alone(bench, monkeypatch, value):
    def gemm(a, b):
        out = product(a, b)
        if len(a) == 8:
            out[-1, out[-1].argmax()] = value
        return out

    monkeypatch.setattr(functional, "gemm", gemm)
    other = Workload("other", lambda make: {"a": make.randn(4, 32), "b": make.randn(16, 32)})
    status, found = bench(Workload("spoilt", operands), other)
    assert status == 1
    assert [result["seconds"] for result in found["results"]] == [None, 2e-6]


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("cuda", [("main", "cuda"), ("old", "cuda-sm80")]),
        ("cuda-sm80", [("old", "cuda-sm80")]),
        ("hip", [("main", "hip")]),
    ],
)
def test_workloads_run_on_their_own_backend(monkeypatch, backend, expected):
    workloads = [Workload("main", operands), Workload("old", operands, backend="cuda-sm80")]
    monkeypatch.setattr(SPECS["gemm"], "workloads", lambda: workloads)
    jobs = benchmark.select_jobs([SPECS["gemm"]], backend)
    assert [(job.workload.name, job.backend) for job in jobs] == expected


@pytest.mark.parametrize(
    "op", [op for op in functional.__all__ if any(work.host for work in SPECS[op].workloads())]
)
def test_shipped_host_workloads_pass_their_check(monkeypatch, op):
    if op == "gemm_fp8" and torch.__version__ < "2.11":
        pytest.skip("its peer takes block scales on a CPU only in later releases of PyTorch")
    monkeypatch.setattr(timing, "host_seconds", lambda runs, device: dict.fromkeys(runs, 1.0))
    jobs = [job for job in benchmark.select_jobs([SPECS[op]], "reference") if job.workload.host]
    assert jobs
    for job in jobs:
        result = benchmark.run_job(job, getattr(functional, op), torch.device("cpu"), PEAKS)
        assert (result.failure, result.peer_failures, result.ratio) == (None, {}, 1.0)


def test_a_cpu_backend_is_refused(capsys):
    assert main(["bench", "--backend", "interpreter"]) == 2
    assert "'interpreter' is a simulator" in capsys.readouterr().err


@pytest.mark.parametrize("flaw", [None, "peer", "ours"])
def test_a_backward_workload_checks_every_gradient(bench, monkeypatch, flaw):
    def wrong_in_b(a, b):
        return product(a, 2 * b - b.detach())

    def ours(a, b):
        return product(a, b) if a.dtype == torch.float32 else wrong_in_b(a, b)

    if flaw == "ours":
        monkeypatch.setattr(functional, "gemm", ours)
    peers = {"slow": wrong_in_b if flaw == "peer" else product}
    _, found = bench(Workload("w", operands, peers, backward=True))
    (result,) = found["results"]
    if flaw != "ours":  # It reads a, b and the output's gradient, and writes theirs.
        assert (result["flops"], result["nbytes"]) == (2 * 8192, 2 * (512 + 1024) + 256)
    assert (bool(result["failure"]), bool(result["peer_failures"])) == (
        flaw == "ours",
        flaw == "peer",
    )


def test_a_backward_workload_has_a_gradient_for_each_output(bench, monkeypatch):
    def two_outputs(a, b):
        return product(a, b), 2 * a

    monkeypatch.setattr(functional, "gemm", two_outputs)
    peers = {"slow": two_outputs, "wrong": lambda a, b: (product(a, b), 3 * a)}
    _, found = bench(Workload("w", operands, peers, backward=True))
    (result,) = found["results"]
    assert not result["failure"] and list(result["peer_failures"]) == ["wrong"]


def test_a_floor_may_be_a_rate_or_a_share_of_the_copy_bandwidth(bench, capsys):
    # 8192 operations and 1792 bytes in 2 µs.
    floors = [(0.004, "TFLOP/s"), (0.005, "TFLOP/s"), (0.22, "copy"), (0.23, "copy")]
    _, found = bench(
        *(Workload("w", operands, {}, *floor, backend="reference") for floor in floors)
    )
    assert [result["floor_met"] for result in found["results"]] == [True, False, True, False]
    assert found["results"][2]["speed"] == pytest.approx(0.224)
    assert "0.23 copy MISSED" in capsys.readouterr().out


def test_a_gradient_that_is_passed_on_costs_no_bytes(monkeypatch):
    monkeypatch.setattr(timing, "device_seconds", lambda runs, *_, **__: dict.fromkeys(runs, 1.0))
    biased = Workload("w", lambda m: {"a": m.randn(8, 32), "b": m.randn(32)}, backward=True)
    job = benchmark.Job(SPECS["add"], biased, "reference")
    result = benchmark.run_job(job, functional.add, torch.device("cpu"), PEAKS)
    assert result.nbytes == 2 * (8 * 32 + 32)


def run_spoilt(monkeypatch, op, workload, spoil):
    monkeypatch.setattr(timing, "device_seconds", lambda runs, *_, **__: dict.fromkeys(runs, 1.0))

    def function(**arguments):
        return spoil(getattr(functional, op)(**arguments))

    job = benchmark.Job(SPECS[op], workload, "reference")
    return benchmark.run_job(job, function, torch.device("cpu"), PEAKS).failure


def test_masked_scores_and_indices_are_checked(monkeypatch):
    masked = Workload("w", causal_indexer(3, 40, fp8=True), fp8=True)
    assert run_spoilt(monkeypatch, "index_scores", masked, torch.clone) is None
    assert "wrong result" in run_spoilt(monkeypatch, "index_scores", masked, torch.nan_to_num)
    (host,) = (workload for workload in SPECS["topk_indices"].workloads() if workload.host)
    picks = replace(host, host=False)
    assert run_spoilt(monkeypatch, "topk_indices", picks, torch.fliplr) is None
    assert "integers differ" in run_spoilt(monkeypatch, "topk_indices", picks, lambda i: i | 1)
