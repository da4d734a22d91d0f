"""`tileops demo`."""

import json
from collections import Counter
from functools import wraps

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tileops._demo import phases, random_model
from tileops.cli import _demo, main
from tileops.integrations.transformers import _attention, _loss

# As deep as the real model, since depth is what makes two bfloat16 runs differ.
NARROW = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 512,
}


@pytest.fixture
def random_demo(monkeypatch, tmp_path):
    def run(*options):
        path = tmp_path / "demo.json"
        sizes = ["--prompt-tokens", "16", "--new-tokens", "4"]
        status = main(["demo", "--random", "llama-3-8b", "--json", str(path), *sizes, *options])
        return status, json.loads(path.read_text())

    narrow = _demo.RANDOM_MODELS["llama-3-8b"] | NARROW
    monkeypatch.setitem(_demo.RANDOM_MODELS, "llama-3-8b", narrow)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "layers"), [("reference", 32), ("interpreter", 1)])
def test_a_random_model_agrees_with_stock(random_demo, capsys, backend, layers):
    status, found = random_demo("--backend", backend, "--layers", str(layers))
    assert (status, found["agrees"], found["layers"]) == (0, True, layers)
    assert {row["backend"] for row in found["kernels"]} == {backend}
    assert all(found[phase]["ratio"] > 0 for phase in phases.PHASES)
    calls = Counter()
    for row in found["kernels"]:
        calls[row["op"]] += row["calls"]
    trained = min(layers, 4)
    # Three prefills, and two phases of four decode steps.
    assert (calls["attention"], calls["attention_backward"]) == (layers * 11 + trained, trained)
    assert "stock tok/s" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "fault"),
    [
        ("prefill", lambda q, k: {"scale": 0.85 * q.shape[3] ** -0.5}),
        ("decode", lambda q, k: {"window": (k.shape[1] - 2, 0)} if q.shape[1] == 1 else {}),
        ("graph_decode", lambda q, k: {"kv_len": None}),
        ("training", lambda q, k: {"scale": 0.85 * q.shape[3] ** -0.5}),
    ],
    ids=["wrong scale", "decode drops a key", "unused keys count", "wrong gradients"],
)
def test_slightly_wrong_attention_disagrees(random_demo, monkeypatch, phase, fault):
    attention = _attention.attention
    wrong = wraps(attention)(lambda q, k, v, **o: attention(q, k, v, **o | fault(q, k)))
    monkeypatch.setattr(_attention, "attention", wrong)
    status, found = random_demo("--backend", "reference", "--phase", phase)
    assert (status, found[phase]["agrees"]) == (1, False)
    assert "failure" not in found[phase] and found.keys() & phases.PHASES.keys() == {phase}


def test_a_failed_phase_loses_no_other(random_demo, monkeypatch, tmp_path):
    def fail(self):
        written.update(json.loads((tmp_path / "demo.json").read_text()))
        raise RuntimeError("out of luck")

    written = {}
    monkeypatch.setattr(phases.Training, "run", fail)
    status, found = random_demo("--backend", "reference", "--layers", "1")
    assert (status, found["training"]["failure"]) == (1, "RuntimeError: out of luck")
    assert found["graph_decode"]["agrees"]
    assert written["decode"]["agrees"] and not written["agrees"]
    assert written.keys() >= {"card", "versions", "commit"}


def test_a_recorded_decode_step_replays(random_demo, monkeypatch):
    """As a CUDA graph does, a trace refuses host reads and freezes all that Python computes."""
    monkeypatch.setattr(phases, "captured", lambda step, device: make_fx(lambda: step())())
    status, _ = random_demo("--backend", "reference", "--layers", "2", "--phase", "graph_decode")
    assert status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "op"),
    [
        ("train", "linear_cross_entropy"),
        ("lora", "low_rank_gemm"),
        ("generate", "joined_gemm"),
        ("graph_prefill", "rope_qk"),
        ("layers_decode", "write_rotated_"),
    ],
)
def test_a_job_runs_beside_its_rivals(random_demo, monkeypatch, job, op):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)  # It takes a minute.
    status, found = random_demo("--backend", "reference", "--layers", "1", "--job", job)
    assert status == 0 and op in {row["op"] for row in found["kernels"]}
    for name, result in found["jobs"].items():
        assert name.startswith(job) and (job == "layers_decode") != (
            "stock" in result["contenders"]
        )
        assert all(each["tokens_per_second"] > 0 for each in result["contenders"].values())


@pytest.mark.slow
def test_a_job_with_another_loss_fails(random_demo, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    right = _loss.linear_cross_entropy
    wrong = wraps(right)(lambda *tensors, **options: right(*tensors, **options) * 1.02)
    monkeypatch.setattr(_loss, "linear_cross_entropy", wrong)
    status, found = random_demo("--backend", "reference", "--layers", "1", "--job", "train")
    assert (status, found["agrees"]) == (1, False)


def test_a_model_that_cannot_fit_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(random_model, "_free_bytes", lambda device: 8 << 30)
    assert main(["demo", "--random", "llama-3-8b"]) == 2
    assert "it has 8.0 GiB; lower --layers" in capsys.readouterr().err


def test_a_folder_without_a_model_is_refused(tmp_path, capsys):
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert f"cannot load the model '{tmp_path}'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_real_model_answers(capsys, missing_toolchain):
    status = main(["demo", "What is the capital of Italy?", "--new-tokens", "12"])
    printed = capsys.readouterr()
    if "cannot load the model" in printed.err:
        missing_toolchain(printed.err)
    assert status == 0 and "Rome" in printed.out
    assert "attention, 211 gemm modules, 30 gated_activation modules, 61 rms_norm" in printed.out
