"""The benchmark's grids of shapes, its families' figures, and the specialists that it finds."""

import json
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

from tileops import functional
from tileops.cli import _bench, _charts, main
from tileops.cli._bench_families import families
from tileops.cli._bench_results import read_run
from tileops_core import benchmark, timing
from tileops_core.benchmark import Result
from tileops_core.cases import Inputs, Workload
from tileops_core.specs import SPECS, specialists
from tileops_core.specs.grid_cases import GRIDS
from tileops_core.specs.model_shapes import MODELS, Shape, random_shapes
from tileops_core.specs.subquadratic.inputs import recurrent

PEAKS = benchmark.Peaks(4e9, 1e12)


def result(op, workload, ratio, peer="cuBLAS", host=False):
    return Result(op, workload, "cuda", host, None, "peer", seconds=1, ratio=ratio, best_peer=peer)


def test_the_table_has_the_published_widths():
    llama = MODELS["Llama-3-8B"]
    assert (llama["qkv"], llama["gate_up"]) == ((6144, 4096), (28672, 4096))
    assert MODELS["Llama-3-70B on 8 cards"]["qkv"] == (1280, 8192)
    assert [len(set(grid.shapes)) for grid in GRIDS] == [66, 100, 20, 15]


def test_random_shapes_repeat_and_span_the_rows():
    shapes = random_shapes(100)
    assert shapes == random_shapes(100) != random_shapes(100, seed=1)
    assert {(shape.m - 1).bit_length() for shape in shapes} == set(range(14))


def test_a_family_has_a_geometric_average_and_a_worst_row():
    rows = [result("gemm", "a", 0.5), result("conv2d", "b", 8.0), result("gemm", "grid 1x8x8", 3.0)]
    rows += [result("gemm", "host", 0.1, host=True)]
    rows += [result("linear_attention", "c", 9.0, "cuDNN causal attention")]
    matmul, grid = families(rows)
    assert (matmul.name, matmul.average, matmul.worst) == ("matmul", pytest.approx(2), rows[0])
    assert (grid.name, grid.floors_met) == ("gemm grid", None)  # It is only a part.


@pytest.mark.parametrize(
    ("usual", "first", "met"),
    [(0.99, 0.89, True), (0.97, 0.97, False), (1.1, 0.87, False), (1.1, None, False)],
)
def test_a_grid_needs_its_average_and_its_worst_floor(usual, first, met):
    rows = [result("gemm", work.name, usual) for work in GRIDS[0].workloads()]
    rows[0] = replace(rows[0], ratio=first, failure=None if first else "Error")
    assert [family.floors_met for family in families(rows)] == [met]


def test_shapes_are_checked_summed_up_and_drawn(monkeypatch, tmp_path, capsys):
    dense, _, _, int4 = GRIDS
    shapes = [Shape(2, 16, 128), Shape(5, 16, 128)]
    monkeypatch.setattr(_bench, "GRIDS", [grid._replace(shapes=shapes) for grid in (dense, int4)])
    monkeypatch.setattr(benchmark, "measure_peaks", lambda device: PEAKS)
    monkeypatch.setattr(
        timing, "device_seconds", lambda runs, *_, **__: {n: 2 if "BLAS" in n else 1 for n in runs}
    )
    path = tmp_path / "shapes.json"
    assert main(["bench", "--backend", "reference", "--shapes", "--json", str(path)]) == 0
    assert "gemm_int4 grid, 2 workloads: average 2.000×" in capsys.readouterr().out
    assert not any(row["peer_failures"] for row in json.loads(path.read_text())["results"])
    against_rows = _charts.charts_of(read_run(path))[0]
    assert against_rows.points() == {"N=16, K=128": [(2, 2.0), (5, 2.0)]}


def test_an_op_with_no_shapes_is_refused(capsys):
    assert main(["bench", "--backend", "reference", "--shapes", "--op", "rope"]) == 2
    assert "--shapes has none for rope" in capsys.readouterr().err


def test_a_specialist_serves_where_it_is_installed_and_has_the_form(monkeypatch):
    q = torch.zeros(1, 4, 2, 8)
    plain = {"q": q, "k": q, "v": q, "causal": True, "bias": None}
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    assert not list(specialists.installed("attention", plain, backward=False))
    library = SimpleNamespace(__spec__=ModuleSpec("x", None), flash_attn_func=lambda *_, **o: o)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", library)
    ((name, peer),) = specialists.installed("attention", plain, backward=False)
    assert (name, peer(**plain)["causal"]) == ("FlashAttention-3", True)
    assert not list(specialists.installed("attention", plain | {"softcap": 1.0}, backward=False))


def test_a_specialists_backward_gets_no_gradient_for_the_last_state(monkeypatch):
    def chunks(q, k, v, g, beta, initial_state, output_final_state):
        return functional.gated_delta_rule(q, k, v, g, beta, return_state=output_final_state)

    library = SimpleNamespace(chunk_gated_delta_rule=chunks)
    monkeypatch.setitem(sys.modules, "fla.ops", library)
    monkeypatch.setattr(specialists, "find_spec", lambda name: True)
    make = Inputs(torch.float32, torch.device("cpu"))
    given = recurrent(1, 5, 2, 8, delta=True, state=False)(make)
    ((_, peer),) = specialists.installed("gated_delta_rule", given, backward=True)
    ours = benchmark._bind_backward(functional.gated_delta_rule, given)
    torch.testing.assert_close(benchmark._bind_backward(peer, given)(), ours())


@pytest.mark.parametrize("op", sorted({entry[0] for entry in specialists._SPECIALISTS}))
def test_each_specialist_has_a_form_for_some_workload(monkeypatch, op):
    monkeypatch.setattr(specialists, "find_spec", lambda name: True)
    make = Inputs(torch.bfloat16, torch.device("cpu"))
    make.device, make._generator = torch.device("meta"), None
    calls = (work.arguments(make) for work in SPECS[op].workloads() if not work.host)
    assert any(list(specialists.installed(op, call, backward=False)) for call in calls)


def test_a_floor_holds_against_the_peers_that_its_workload_names():
    row = Result("gemm", "w", "cuda", False, 1.5, "peer", seconds=1.0, flops=1, nbytes=1)
    row.peer_seconds = {"named": 2.0, "specialist": 0.5}
    benchmark._compare(row, PEAKS, Workload("w", dict, {"named": print}))
    assert (row.best_peer, row.ratio, row.speed, row.floor_met) == ("specialist", 0.5, 2.0, True)
