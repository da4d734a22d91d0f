"""What the first release stored opens whole."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tileops
from tileops import layers
from tileops.cli import main
from tileops_core.dispatch import OPERATORS
from tileops_core.plan import Plan, record_calls
from tileops_core.tuning import store

V1 = Path(__file__).with_name("v1")
LAYERS = sorted((V1 / "layers").glob("*.pt"))
needs_the_writers_pytorch = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="PyTorch does not read a later version's programs"
)


def read(name):
    return json.loads((V1 / "results" / name).read_text())


def distance(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def test_no_layer_is_missing():
    assert len(LAYERS) == 14


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("path", LAYERS, ids=lambda path: path.stem)
def test_a_state_dict_gives_the_same_layer(path, assign):
    saved = torch.load(path)
    factory = {"dtype": torch.bfloat16, "device": "meta" if assign else "cpu"}
    layer = getattr(layers, saved["layer"])(*saved["args"], **saved["options"], **factory)
    layer.load_state_dict(saved["state_dict"], assign=assign)
    with torch.no_grad(), tileops.use_backend("interpreter"), record_calls() as served:
        out = layer(saved["input"])
    assert {call.backend for call in served} == {"interpreter"}
    assert distance(out, saved["output"]) < torch.finfo(torch.bfloat16).eps


@needs_the_writers_pytorch
@pytest.mark.parametrize(
    ("name", "backend", "ops", "tolerance"),
    [("every_op", "reference", 33, 1e-5), ("decomposed", "interpreter", 3, 2**-7)],
)
def test_an_exported_program_gives_the_same_results(name, backend, ops, tolerance):
    saved = torch.load(V1 / "programs" / f"{name}.pt")
    program = torch.export.load(V1 / "programs" / f"{name}.pt2").module()
    with record_calls() as served:
        outputs = program(saved["inputs"])
    assert {call.backend for call in served} == {backend}
    assert len({call.op for call in served}) >= ops
    torch.testing.assert_close(outputs, saved["outputs"], rtol=tolerance, atol=tolerance)
    assert torch.equal(saved["inputs"]["cache"], saved["cache_afterwards"])


@pytest.fixture
def old_cache(tmp_path, monkeypatch):
    shutil.copytree(V1 / "tunings-v1", tmp_path / "tunings-v1")
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    OPERATORS["gemm"].plans.clear()
    yield
    store._tunings_under.cache_clear()
    OPERATORS["gemm"].plans.clear()


def test_a_tuning_is_listed(old_cache, capsys):
    assert main(["cache"]) == 0
    assert "block_m=128 block_n=128 block_k=32 stages=4" in capsys.readouterr().out


def test_a_tuning_still_decides_its_call(old_cache, monkeypatch):
    chosen, make = [], Plan.__init__

    def noting(self, spec, route, config=None):
        chosen.append(config)
        make(self, spec, route, config)

    monkeypatch.setattr(Plan, "__init__", noting)
    a, b = torch.ones(2, 80, 256, dtype=torch.bfloat16)
    before = tileops.cache_info().tunings
    with tileops.use_backend("interpreter"), tileops.autotune():
        assert (tileops.functional.gemm(a, b) == 256).all()
    assert tileops.cache_info().tunings == before
    assert [(config["block_m"], config["block_k"]) for config in chosen] == [(128, 32)]


def test_a_benchmark_is_shown_drawn_and_copied(tmp_path, capsys):
    copy, chart = tmp_path / "copy.json", tmp_path / "chart.svg"
    source = V1 / "results" / "bench.json"
    assert main(["bench", "--from", str(source), "--json", str(copy), "--plot", str(chart)]) == 0
    assert json.loads(copy.read_text()) == read("bench.json")
    shown = capsys.readouterr().out
    assert "176.0 µs" in shown and "6 of 6 floors met; 0 of 7 failed" in shown
    assert "1.32× cuDNN" in chart.read_text()


def assert_has_every_field(new, old):
    """No command reads these files. Users' scripts do, so today's files must suit them too."""
    assert type(new) is type(old) or None in (new, old)
    if isinstance(old, dict):
        for name in old.keys() - {"versions", "commit"}:
            assert_has_every_field(new[name], old[name])
        assert new.keys() >= old.keys()
    elif isinstance(old, list) and old:
        assert_has_every_field(new[0], old[0])


@pytest.fixture
def written(tmp_path, capsys, missing_toolchain):
    def run(command, *options):
        status = main([command, "--json", str(tmp_path / "new.json"), *options])
        if "cannot load the model" in (errors := capsys.readouterr().err):
            missing_toolchain(errors)
        assert status == 0, errors
        return json.loads((tmp_path / "new.json").read_text())

    return run


@pytest.mark.slow
def test_a_random_demos_file_has_todays_fields(written, monkeypatch):
    from tileops.serving._models import RANDOM_MODELS

    narrow = {"hidden_size": 256, "intermediate_size": 64, "vocab_size": 64}
    monkeypatch.setitem(RANDOM_MODELS, "llama-3-8b", RANDOM_MODELS["llama-3-8b"] | narrow)
    new = written("demo", "--random", "llama-3-8b", "--layers", "1", "--backend", "reference")
    old = read("demo-random.json")
    assert_has_every_field(new, old)
    assert new["format"] == old["format"]


@pytest.mark.slow
def test_a_demos_file_has_todays_fields(written):
    new, old = written("demo", "--backend", "reference", "--new-tokens", "10"), read("demo.json")
    assert_has_every_field(new, old)
    assert (new["format"], new["answer"]) == (old["format"], old["answer"])


@pytest.mark.slow
def test_a_conformance_file_has_todays_fields(tmp_path):
    path, old = tmp_path / "new.json", read("conformance.json")
    options = ["--backend", "interpreter", "--op", "mul", "--json", str(path)]
    command = [sys.executable, "-m", "tileops", "conformance", *options]
    subprocess.run([*command, "--", "-k", "test_values and 33x128-bfloat16"], check=True)
    new = json.loads(path.read_text())
    assert_has_every_field(new, old)
    assert new["format_version"] == old["format_version"]
