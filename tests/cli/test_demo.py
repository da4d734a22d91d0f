"""`tileops demo`."""

import json

import pytest

from tileops.cli import _demo, _random_llama, main
from tileops.integrations.transformers import _attention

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


@pytest.mark.parametrize(("backend", "layers"), [("reference", 32), ("interpreter", 1)])
def test_a_random_model_agrees_with_stock(random_demo, capsys, backend, layers):
    status, found = random_demo("--backend", backend, "--layers", str(layers))
    assert (status, found["agrees"], found["layers"]) == (0, True, layers)
    assert {row["backend"] for row in found["kernels"]} == {backend}
    steps = 1 + found["decode"]["tokens"]
    attention = [row["calls"] for row in found["kernels"] if row["op"] == "attention"]
    assert sum(attention) == layers * steps
    assert "stock tok/s" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("phase", "fault"),
    [
        ("prefill", lambda q, k: {"scale": 0.85 * q.shape[3] ** -0.5}),
        ("decode", lambda q, k: {"window": (k.shape[1] - 2, 0)} if q.shape[1] == 1 else {}),
    ],
    ids=["wrong scale", "decode drops a key"],
)
def test_slightly_wrong_attention_disagrees(random_demo, monkeypatch, phase, fault):
    attention = _attention.attention
    monkeypatch.setattr(
        _attention, "attention", lambda q, k, v, **o: attention(q, k, v, **o | fault(q, k))
    )
    status, found = random_demo("--backend", "reference")
    assert (status, found[phase]["agrees"]) == (1, False)


def test_a_model_that_cannot_fit_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(_random_llama, "_free_bytes", lambda device: 8 << 30)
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
    assert "attention, 211 gemm modules, 61 rms_norm modules" in printed.out
