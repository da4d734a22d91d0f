"""The generated pages follow the result files, and claim no more than those show."""

import json
import shutil
from dataclasses import asdict

import pytest

import tileops_conformance
from benchmarks.report import evidence, jobs, models, pages, speed
from benchmarks.report.support import Matrix
from tileops_core.benchmark import Result
from tileops_core.errors import CommandError


def test_the_committed_pages_are_those_of_the_committed_results():
    assert pages.stale(pages.ROOT) == [], "run make report"


def test_each_headline_is_a_workload():
    assert speed.HEADLINES.keys() <= speed._workloads().keys()


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(pages.ROOT / "docs", tmp_path / "docs")
    shutil.copytree(pages.ROOT / pages.RESULTS, tmp_path / pages.RESULTS)
    shutil.copy(pages.ROOT / "README.md", tmp_path)
    return tmp_path


def add_run(folder, card, *changes):
    """A run that is later than any other."""
    run = speed.merged(speed.read_runs(folder)).document()
    rows = [asdict(Result("gemm", "w", "cuda", False, None, "peer")) | c for c in changes]
    run |= {"card": card or run["card"], "date": "2999-01-01T00:00:00+00:00", "results": rows}
    (folder / "a-operators.json").write_text(json.dumps(run))


def test_a_later_row_replaces_an_earlier_and_the_prose_stays(checkout):
    page = checkout / "docs/speed.md"
    page.write_text("My own words.\n" + page.read_text())
    slow = {"op": "gemm", "workload": "4096x4096x4096", "seconds": 1e-3, "floor": 0.95}
    slow |= {"ratio": 0.5, "best_peer": "cuBLAS", "floor_met": False}
    new = {"op": "later_op", "workload": "a|b <i>", "failure": "Error"}
    add_run(checkout / pages.RESULTS, None, slow, new)
    changed = {path.name for path in pages.write(checkout)}
    assert changed >= {"README.md", "speed.md", "ratios.svg", "roofline.svg"}
    assert pages.stale(checkout) == []
    lines = page.read_text().splitlines()
    (gemm,) = [line for line in lines if line.startswith("| `gemm` 4096x4096x4096 |")]
    assert "0.50× cuBLAS" in gemm and "**missed**" in gemm
    assert r"| `later_op` a\|b &lt;i&gt; | **failed** |  |  |  |" in lines
    assert lines[0] == "My own words."


def test_a_peer_that_does_other_work_makes_no_headline(checkout):
    row = {"op": "linear_attention", "workload": "4x8192 32 D128", "seconds": 1e-3, "ratio": 9.87}
    for peer, shown in (("cuDNN causal attention", False), ("flash-linear-attention", True)):
        add_run(checkout / pages.RESULTS, None, row | {"best_peer": peer})
        texts = pages._texts(checkout)
        assert ("9.87×" in texts["README.md"]) == shown
        assert f"9.87× {peer}" in texts["docs/speed.md"]


def test_two_cards_are_never_mixed(checkout):
    add_run(checkout / pages.RESULTS, "Another card", {"seconds": 1e-3})
    runs = speed.read_runs(checkout / pages.RESULTS)
    assert len(speed.merged(runs).results) == 1
    assert "without a result" in speed.brief(runs, speed.read_shapes(checkout / pages.RESULTS))


@pytest.mark.parametrize(
    ("agrees", "liger", "expected"),
    [
        (True, 100, "| 110 | 1.10× Liger; 2.00× stock; torch.compile did not run |  | 1.05× |"),
        (True, 108, "1.02× Liger; 2.00× stock; torch.compile did not run |  | 1.05×, **missed** |"),
        (False, 100, "| **failed** | torch.compile did not run |  | 1.05×, **missed** |"),
    ],
)
def test_a_job_is_judged_by_its_best_rival(tmp_path, agrees, liger, expected):
    rates = {"tileops": 110, "stock": 55, "Liger": liger}
    contenders = {name: {"tokens_per_second": rate} for name, rate in rates.items()}
    job = {"agrees": agrees, "contenders": contenders | {"torch.compile": {"not_run": "full"}}}
    run = {"model": "llama-3.2-1b", "layers": 16, "card": "A card", "commit": "abc", "date": ""}
    (tmp_path / "jobs.json").write_text(json.dumps(run | {"jobs": {"train 8x2048": job}}))
    page = jobs.in_full(tmp_path)
    assert expected in page and page.startswith(f"{int('missed' not in expected)} of 12 floors")


def test_a_lost_marker_costs_no_prose(checkout):
    page = checkout / "docs/support.md"
    page.write_text(page.read_text().replace("<!-- end -->", "", 1))
    with pytest.raises(CommandError, match="generated: forward"):
        pages.write(checkout)


FORWARD = ["rope: a"]
BOTH = [*FORWARD, "rope_table_backward: b"]
TESTS = {
    "test_values[rope-basic]": FORWARD,
    "test_values[rope-empty]": [],
    "test_gradients[rope-basic]": BOTH,
    "test_torch_compile[rope-basic]": BOTH,
    "test_configs[rope_table_backward-basic]": BOTH[1:],
}
BASIC, EMPTY, GRADIENTS, COMPILE, STEP = TESTS


@pytest.mark.parametrize(
    ("backend", "changes", "expected"),
    [
        ("hip", {}, ["hardware"] * 3),
        ("hip-sim", {EMPTY: "not_run"}, ["simulated"] * 3),
        ("hip", {EMPTY: "not_run"}, ["hardware, 1 of 2 tests", "hardware", "hardware"]),
        ("hip", {STEP: None, COMPILE: None}, ["hardware", "hardware, 1 of 2 tests", "no result"]),
        ("hip", {STEP: "failed"}, ["hardware", "hardware, **1 failed**", "hardware"]),
        ("hip", {BASIC: "failed"}, ["hardware, **1 failed**", "hardware", "hardware"]),
        ("hip", {BASIC: "declined", GRADIENTS: None}, ["absent", "no result", "hardware"]),
        ("hip", {BASIC: None}, ["no result", "hardware", "hardware"]),
        ("hip", {EMPTY: "declined"}, ["hardware, 1 declined", "hardware", "hardware"]),
    ],
)
def test_a_cell_says_what_ran(monkeypatch, tmp_path, backend, changes, expected):
    monkeypatch.setattr(evidence, "_suite_tests", lambda on_reference: set(TESTS))
    outcomes = dict.fromkeys(TESTS, "passed") | changes
    results = [{"test": t, "outcome": o, "kernels": TESTS[t]} for t, o in outcomes.items() if o]
    run = dict.fromkeys(["device", "versions", "commit", "conforms"], None)
    run |= {"format_version": 1, "backend": backend, "counts": {}, "ops": ["rope"]}
    path = tmp_path / "conformance.json"
    path.write_text(json.dumps(run | {"results": results}))
    evidence.digest(path, tmp_path)
    cells = [Matrix(tmp_path).cell("hip", "rope", a) for a in ("forward", "backward", "fullgraph")]
    assert [*map(str, cells)] == expected


@pytest.mark.parametrize(
    ("child", "expected"),
    [
        ("", "compiled only"),
        ("<skipped/>", "no result"),
        ("<failure/>", "no result, **fails its compilation test**"),
    ],
)
def test_a_compilation_is_no_run(tmp_path, child, expected):
    noted = {"backend": "hip", "chip": "gfx942", "op": "rope", "commit": "abc"}
    properties = "".join(f'<property name="{k}" value="{v}"/>' for k, v in noted.items())
    path = tmp_path / "compiled.xml"
    path.write_text(f"<all><testcase><properties>{properties}</properties>{child}</testcase></all>")
    evidence.digest(path, tmp_path)
    matrix = Matrix(tmp_path)
    assert str(matrix.cell("hip", "rope", "forward")) == expected
    assert str(matrix.cell("hip", "rope", "fullgraph")) == "no result"


@pytest.mark.slow
def test_a_real_run_of_part_of_the_suite(tmp_path):
    path = tmp_path / "conformance.json"
    tileops_conformance.main("reference", ["pack_mla_cache"], path, ["-q", "-k", "values"])
    passed = json.loads(path.read_text())["counts"]["passed"]
    evidence.digest(path, tmp_path)
    cell = Matrix(tmp_path).cell("reference", "pack_mla_cache", "forward")
    assert str(cell).startswith(f"CPU, {passed} of ")


def test_a_model_that_was_not_compared_is_no_pass(tmp_path):
    def ran(checks, **stock_fails):
        run = {"checks": checks, "calls": {"attention": 2}, "attention_left": []}
        return {"stock_fails": stock_fails, "patched": run, "by_name": run}

    rows = {
        "good": ran({"plain": "same"}),
        "half": ran({"plain": "same"}, train="no gradient"),
        "wrong": ran({"plain": "differs by 0.5"}),
        "broken": ran({}, plain="a|b <i>"),
        "absent": {"not_built": "ImportError"},
    }
    sweep = {"format_version": 1, "backend": "reference", "transformers": "5.17.0", "commit": "abc"}
    (tmp_path / "architectures-a.json").write_text(json.dumps(sweep | {"models": rows}))
    blocks = models.blocks(tmp_path)
    assert blocks["sweeps"].endswith("| 5 | 1 | 1 | 1 | 1 | 1 |")
    assert blocks["models"].endswith("| On TileOPs | 2 | good, half |")
    assert (
        r"| broken | 5.17.0 | Stock cannot run it | plain: a\|b &lt;i&gt; |" in blocks["untested"]
    )
