"""`tileops build` makes a wheel whose programs run with no compiler, here on the mock driver."""

import json
import random
import shlex
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest
import torch

from tileops.cli import _build, main
from tileops.integrations.transformers import _twin, patch
from tileops.serving import _bundled
from tileops.serving._server import Server, read_config
from tileops_core.compiling.listing import cross_target, programs_of, rehearsal

pytestmark = [pytest.mark.compile, pytest.mark.slow]

USE = """
import sys, warnings, torch
import tileops_cuda.probe
from tileops.cli import main

sys.modules["tilelang"] = None
tileops_cuda.probe.missing_tilelang = lambda: "TileLang is not installed"
warnings.showwarning = lambda message, *_: print("warned:", message)
main(["info"])
try:
    tileops.functional.rms_norm(torch.ones(3, 64, dtype=torch.bfloat16))
except tileops.BackendUnavailableError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def use(with_mock_driver, tmp_path_factory):
    """Makes the call with that folder's packages, an empty cache, and no program on the path."""

    def use(site):
        empty = str(tmp_path_factory.mktemp("empty"))
        variables = dict.fromkeys(("PATH", "CUDA_HOME", "TILEOPS_CACHE_DIR"), empty)
        return with_mock_driver(USE, PYTHONPATH=str(site), **variables)

    return use


@pytest.fixture(scope="module")
def wheel(use, tmp_path_factory):
    """From the command that the error gives."""
    folder = tmp_path_factory.mktemp("wheel")
    error, command = use(folder).splitlines()[-2:]
    assert "no installed bundle has the row_norm program" in error and "TileLang" in error
    subprocess.check_call([sys.executable, "-m", *shlex.split(command)], cwd=folder)
    (path,) = folder.glob("tileops_bundle_sm_90_*.whl")
    return path


@pytest.fixture
def site(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    return tmp_path


def test_pip_installs_it_and_it_launches(wheel, use, tmp_path):
    options = ["--quiet", "--no-deps", "--no-index", "--target", tmp_path, wheel]
    subprocess.check_call([sys.executable, "-m", "pip", "install", *options])
    printed = use(tmp_path)
    assert "programs for rms_norm on sm_90" in printed and "warned" not in printed
    assert json.loads(printed.splitlines()[-1])["name"] == "row_norm_kernel"


def edit(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def flip_a_bit_of_each_program(manifest):
    files = json.loads(manifest.read_text())["files"]
    for name in {*files.values()} - {files["runtime"]}:
        content = bytearray((path := manifest.with_name(f"{name}.so")).read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (edit(version="0.0.9"), "made for TileOPs 0.0.9"),
        (edit(sources="0" * 64), "made for another build"),
        (edit(arch="sm_80"), "made for sm_80, and the device is sm_90"),
        (lambda path: path.write_text('{"version": '), "manifest.json is damaged"),
        (flip_a_bit_of_each_program, ".so is damaged"),
    ],
)
def test_a_faulty_bundle_is_named_and_never_run(site, use, spoil, reason):
    (manifest,) = site.glob("*/manifest.json")
    spoil(manifest)
    printed = use(site)
    (warning,) = (line for line in printed.splitlines() if line.startswith("warned"))
    assert manifest.parent.name in warning and reason in warning
    assert "row_norm_kernel" not in printed and "tileops build --arch sm_90" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--arch", "sm_75"], "cannot compile for sm_75"),
        (["--arch", "gfx942"], "no installed backend compiles for"),
        (["--call", "{"], "cannot use this --call"),
        (["--call", '{"op": "rms", "tensors": {}}'], "unknown op 'rms'"),
        (["--call", '{"op": "add", "tensors": {"c": ["int8", [], [], true]}}'], "no argument c"),
        (
            ["--call", '{"op": "softmax", "tensors": {"x": ["float64", [4], [1], true]}}'],
            "no kernel",
        ),
        (["--out", __file__], "cannot make the folder"),
        ([f"{__file__}.json"], "cannot use the configuration"),
    ],
)
def test_a_bad_command_builds_nothing(nvcc, tmp_path, capsys, options, message):
    assert main(["build", "--arch", "SM_90", "--out", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err and not [*tmp_path.iterdir()]


def test_a_models_programs_serve_any_size_on_any_number_of_sms(nvcc, monkeypatch):
    monkeypatch.setattr(_bundled, "_LORA_RANKS", ())
    config, dtype = read_config("llama-3-8b"), torch.bfloat16
    config.update({"hidden_size": 512, "intermediate_size": 896, "vocab_size": 2000})
    config.update({"num_attention_heads": 4, "num_key_value_heads": 1})
    backend, target = cross_target("sm_90")
    listed = _bundled.serving_calls(config, dtype, None) + _bundled.training_calls(config, dtype)
    bundled = {*_build.programs_for(listed, backend, target)}

    server = Server(config, dtype, torch.device("cpu"), None, rehearsing=True)
    trained, draw = patch(_twin.twin_of(config, dtype), fused_loss=True), random.Random(0)
    for _ in range(30):
        batch = draw.randint(1, 64)
        length = round((6000 / batch) ** draw.random()) + 1
        with rehearsal() as calls:
            server.serve([(batch, length)], "")
            _twin.train(trained, torch.zeros(batch, length, dtype=torch.long), draw.randint(0, 1))
        card = replace(target, processors=draw.randint(10, 150))
        needed = {*programs_of(calls, backend, card, configs=1)}
        assert len(needed) > 10 and not needed - bundled, (batch, length, card)
