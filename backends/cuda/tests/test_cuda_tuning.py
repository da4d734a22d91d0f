"""Tuning finds the shipped speed by itself, and `tileops tune` leaves a server nothing to do."""

import random
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import tileops
from tileops.functional import attention, gemm
from tileops.serving._server import Server, read_config  # noqa: F401  For the new process.
from tileops_core.timing import device_seconds
from tileops_core.tuning.background import BACKGROUND

pytestmark = pytest.mark.slow
PRODUCTS = [(4096, 4096, 4096), (128, 7168, 16384), (16, 14336, 4096)]
# Batch, queries and keys.
ATTENTIONS = [(4, 4096, 4096), (64, 1, 4096)]


def calls():
    randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    for m, n, k in PRODUCTS:
        yield f"gemm {m}x{n}x{k}", partial(gemm, randn(m, k), randn(n, k))
    for batch, queries, keys in ATTENTIONS:
        q, (k, v) = randn(batch, queries, 32, 128), randn(2, batch, keys, 8, 128)
        yield f"attention {batch}x{queries}x{keys}", partial(attention, q, k, v, causal=True)


def served_steps(count, most_tokens):
    """Every batch from 1 to 64, at seeded lengths from a token up."""
    draw = random.Random(0)
    batches = [1 + index % 64 for index in range(count)]
    return [(batch, round((most_tokens / batch) ** draw.random())) for batch in batches]


def cache_info_after(statement):
    """In a new process, which has this module's names."""
    script = f"import runpy; vars().update(runpy.run_path({__file__!r})); {statement}\n"
    script += "print(*tileops.cache_info())"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    return tuple(map(int, printed.splitlines()[-1].split()))


@pytest.fixture
def empty_cache(install_plugin, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TILEOPS_AUTOTUNE", raising=False)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:tuning .* left out")
def test_tuning_reaches_the_shipped_speed_without_the_rules(install_plugin, empty_cache):
    def on(backend, call):
        with tileops.use_backend(backend):
            return call()

    install_plugin(Path(__file__).with_name("unruly.py"))
    ratios, before = {}, tileops.cache_info().tunings
    for name, call in calls():
        on("unruly", call)
        BACKGROUND.finish()
        seconds = device_seconds(
            {name: partial(on, name, call) for name in ("cuda", "unruly")}, torch.device("cuda")
        )
        ratios[name] = round(seconds["cuda"] / seconds["unruly"], 3)
    print(ratios)
    assert tileops.cache_info().tunings - before == len(ratios)
    again = "tileops.set_backend('unruly'); [call() for _, call in calls()]"
    compiles, disk_hits, tunings = cache_info_after(again)
    assert (compiles, tunings) == (0, 0) and disk_hits > 0
    assert min(ratios.values()) >= 0.97


@pytest.mark.gpu
def test_a_graph_captures_no_tuning():
    a = torch.randn(333, 4096, dtype=torch.bfloat16, device="cuda")
    expected, graph, before = gemm(a, a), torch.cuda.CUDAGraph(), tileops.cache_info().tunings
    with tileops.autotune(), torch.cuda.graph(graph):
        out = gemm(a, a)
    graph.replay()
    assert torch.equal(out, expected) and tileops.cache_info().tunings == before


@pytest.mark.gpu
def test_after_tuning_llama_a_server_compiles_nothing(empty_cache):
    subprocess.check_call([sys.executable, "-m", "tileops", "tune", "llama-3-8b"])
    server = "Server(read_config('llama-3-8b'), torch.bfloat16, torch.device('cuda'), [16])"
    serve = f"{server}.serve([*served_steps(192, 40_000), (1, 70_001)], '')"
    compiles, disk_hits, tunings = cache_info_after(serve)
    assert (compiles, tunings) == (0, 0) and disk_hits > 0
