"""A vendor's own PyTorch device, with no float64 and few functions, gets all that a GPU does.

A process can have only one such device, and keeps it, so each use is a new process.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tileops.backend import cached_build

pytestmark = pytest.mark.compile

HERE = Path(__file__).parent
LEAST = "gemm attention rms_norm gated_activation"
TO_TRAIN = "attention_backward rms_norm_backward gated_activation_backward"


@pytest.fixture(scope="module")
def library(tmp_path_factory, install_plugin):
    source, package = HERE / "mock_device.cc", Path(torch.__file__).parent
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{package}/include", source]
    command += [f"-L{package}/lib", "-ltorch_cpu", "-lc10"]
    copy = tmp_path_factory.mktemp("device") / "mock.so"
    cached_build(
        source.read_text() + torch.__version__ + str(package),
        ".so",
        lambda path: subprocess.run([*command, "-o", path], check=True),
        lambda path: copy.write_bytes(path.read_bytes()),
    )
    install_plugin(HERE / "mock.py")
    return copy


@pytest.fixture
def python(library, monkeypatch, tmp_path):
    def run(*arguments, status=0, **variables):
        given = {"MOCK_LIBRARY": library, "TILEOPS_CACHE_DIR": tmp_path / "cache", **variables}
        with monkeypatch.context() as patch:
            for name, value in given.items():
                patch.setenv(name, str(value))
            command = [sys.executable, *map(str, arguments)]
            done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout

    return run


@pytest.fixture
def tileops_json(python, tmp_path):
    def run(command, *options, **settings):
        asked = ["--backend", "mock", "--json", "out.json", *options]
        python("-m", "tileops", command, *asked, **settings)
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_it_passes_the_whole_suite(tileops_json):
    found = tileops_json("conformance", "--", "-q")
    assert (found["conforms"], found["filter"], found["counts"]["declined"]) == (True, {}, 0)
    outcomes = {r["outcome"] for r in found["results"] if r["test"].startswith("test_opcheck")}
    assert outcomes == {"passed"}


def test_a_wrong_kernel_fails_there(tileops_json):
    options = "--op", "rms_norm", "--", "-k", "301x128 or test_generated and not storm"
    found = tileops_json("conformance", *options, status=1, MOCK_FAULT="too_large")
    assert found["counts"]["failed"] == len(found["results"]) == 3


@pytest.mark.parametrize(("fault", "replayed"), [("", "passed"), ("reads_lengths", "failed")])
def test_its_own_streams_and_graphs_are_used(tileops_json, fault, replayed):
    options = "--op", "mla_decode", "--", "-k", "side_stream or graph_replay"
    found = tileops_json(
        "conformance", *options, status=int(bool(fault)), MOCK_RICH=1, MOCK_FAULT=fault
    )
    outcomes = {
        (result["test"].partition("[")[0], result["outcome"]) for result in found["results"]
    }
    assert outcomes == {("test_side_stream", "passed"), ("test_graph_replay", replayed)}


CAPTURE = """
import pytest, torch, tileops
tileops.list_backends()
logits, target = torch.zeros(2, 8).to("mock"), torch.tensor([1, 8]).to("mock")
with torch.mock.graph(torch.mock.MockGraph()), pytest.raises(RuntimeError) as caught:
    tileops.functional.cross_entropy(logits, target)
print(caught.value)
"""


def test_a_value_out_of_range_is_an_error_in_a_capture_too(python):
    assert "target has a value out of range" in python("-c", CAPTURE, MOCK_RICH=1)


BENCH = """
import sys
from tileops.cli import main
from tileops_core import timing
from tileops_core.cases import Workload
from tileops_core.specs import SPECS

def rows(make):
    return {"x": make.randn(8, 64)}

timing._FLUSH_BYTES = 4096  # Each of this device's operators copies its tensors.
peers = {"PyTorch": lambda x: x.softmax(-1)}
passes = [Workload("forward", rows, peers), Workload("backward", rows, peers, backward=True)]
SPECS["softmax"].workloads = lambda: passes
sys.exit(main(["bench", "--backend", "mock", "--op", "softmax", "--json", "out.json"]))
"""


@pytest.mark.parametrize("rich", [0, 1], ids=["by the host's clock", "by its events and graphs"])
def test_it_is_benchmarked(python, tmp_path, rich):
    python("-c", BENCH, MOCK_RICH=rich)
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["card"], len(found["results"])) == ("mock", 2)
    for result in found["results"]:
        assert (result["kernels"], result["best_peer"]) == (["on_the_host"], "PyTorch")
        assert 0 < result["seconds"] < 0.1 and result["roofline_share"] > 0


TUNE = """
import torch, tileops
from tileops_core.tuning.background import BACKGROUND
tileops.list_backends()
for _ in range(2):  # The first call does not wait for the candidates.
    tileops.functional.layer_norm(torch.randn(4, 64).to("mock"))
    BACKGROUND.finish()
print(tileops.cache_info().tunings)
"""


def test_it_is_tuned_once(python):
    assert [python("-W", "error::UserWarning", "-c", TUNE) for _ in range(2)] == ["1\n", "0\n"]
    assert "pause=0" in python("-m", "tileops", "cache", "show").replace("pause=0.02", "")


LLAMA = """
import copy, sys, torch, tileops, tileops_mock
from transformers import LlamaConfig, LlamaForCausalLM
from tileops.integrations.transformers import patch
from tileops_core.plan import record_calls

tileops.set_backend("mock")
torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
stock = LlamaForCausalLM(LlamaConfig(**sizes, **heads, initializer_range=0.2))
model, tokens = patch(copy.deepcopy(stock).to("mock"), strict=True), torch.randint(3, 50, (2, 9))
with record_calls() as calls:
    if sys.argv[1] == "generate":
        options = {"max_new_tokens": 5, "do_sample": False}
        found = model.generate(tokens.to("mock"), **options).cpu()
        assert torch.equal(found, stock.generate(tokens, **options))
    else:
        for one, given in (stock, tokens), (model, tokens.to("mock")):
            one(given, labels=given).loss.backward()
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, atol=1e-4, rtol=1e-4)
assert {call.backend for call in calls} == {"mock"}
print(*tileops_mock.launched)
"""


@pytest.mark.parametrize("job", ["generate", "train"])
def test_the_guides_least_set_runs_a_patched_llama(python, job):
    ops = LEAST if job == "generate" else f"{LEAST} {TO_TRAIN}"
    guide = (HERE.parents[1] / "docs/devices.md").read_text()
    assert all(f"`{op}`" in guide for op in ops.split())
    assert set(python("-c", LLAMA, job, MOCK_OPS=ops).split()) == set(ops.split())
