"""No command destroys a file, and what a file holds stays data."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tileops.backend import cached_build
from tileops.cli import _bench, _demo, main
from tileops_core.tuning import store
from tileops_core.tuning.problem import Problem

STORED = Path(__file__).parents[1] / "stored/v1/results/bench.json"
LAST = b"the last whole file"
HOSTILE = "a\x1b[2J\x9b\r\u202e\ud800\x00b"
SHOWN = r"a\x1b[2J\x9b\r\u202e\ud800\x00b"


def run(*arguments):
    return main([*map(str, arguments)])


@contextmanager
def full_disk():
    """A write past 100 bytes fails. The limit is inherited, and would cut bytecode files short."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(sys, "dont_write_bytecode", True)
        patches.setenv("PYTHONDONTWRITEBYTECODE", "1")
        patches.setenv("TILEOPS_COMMIT", "0")  # Or git would be killed, and leave its lock behind.
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["bench", "--from", STORED, "--json"], "old.json"),
        (["bench", "--from", STORED, "--op", "gemm", "--plot"], "old.svg"),
        (["demo", "--random", "llama-3-8b", "--backend", "reference", "--json"], "old.json"),
    ],
)
def test_a_full_disk_keeps_the_last_file(tmp_path, monkeypatch, capsys, command, name):
    pytest.importorskip("matplotlib.figure")  # Its first import stores a list of fonts.
    monkeypatch.setattr(_demo, "_compare_random", lambda *_: [{"agrees": True}])
    (old := tmp_path / name).write_bytes(LAST)
    with full_disk():
        status = run(*command, old)
    assert (status, old.read_bytes(), [*tmp_path.iterdir()]) == (2, LAST, [old])
    assert f"cannot write {old}: File too large" in capsys.readouterr().err


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_conformance_file(tmp_path):
    (old := tmp_path / "old.json").write_bytes(LAST)
    options = ["--backend=reference", "--op=mul", f"--json={old}", "--tb=no", "-s", "-kvector"]
    suite = ["--pyargs", "tileops_conformance", "-p", "no:cacheprovider"]
    with full_disk():
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *suite, *options], capture_output=True, cwd=tmp_path
        )
    assert (done.returncode, old.read_bytes()) == (2, LAST), done.stdout
    assert b"cannot write" in done.stderr


@pytest.fixture
def results(tmp_path):
    return Path(shutil.copy(STORED, tmp_path / "results.json"))


@pytest.mark.parametrize("link", [None, Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(
    ("filters", "status"), [([], 0), (["--op", "gemm"], 2), (["--workload", "host"], 2)]
)
def test_a_file_is_not_cut_down_in_place(results, link, filters, status):
    target = results.with_name("link.json") if link else results
    if link:
        link(target, results)
    assert run("bench", "--from", results, "--json", target, *filters) == status
    assert results.read_bytes() == target.read_bytes() == STORED.read_bytes()


def test_a_chart_does_not_overwrite_results(results, capsys):
    (chart := results.with_name("chart.svg")).symlink_to(results)
    assert run("bench", "--from", results, "--plot", chart) == 2
    assert run("bench", "--from", STORED, "--json", results, "--plot", chart) == 2
    assert results.read_bytes() == STORED.read_bytes()
    assert capsys.readouterr().err.count("--plot would overwrite") == 2


def test_a_link_and_a_files_mode_are_kept(results):
    results.chmod(0o600)
    (link := results.with_name("link.json")).symlink_to(results)
    assert run("bench", "--from", STORED, "--op", "gemm", "--json", link) == 0
    assert link.is_symlink() and results.stat().st_mode & 0o777 == 0o600
    assert len(json.loads(results.read_text())["results"]) == 1


def test_results_may_go_to_a_pipe():
    reading, writing = os.pipe()
    assert run("bench", "--from", STORED, "--json", f"/dev/fd/{writing}") == 0
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pipe.read() == STORED.read_bytes()


def test_stored_results_are_converted_once(tmp_path, monkeypatch):
    converted, convert = [], _bench.Run.document
    monkeypatch.setattr(_bench.Run, "document", lambda run: converted.append(0) or convert(run))
    assert run("bench", "--from", STORED, "--json", tmp_path / "copy.json") == 0
    assert len(converted) == 1


def changed(path, row=None, **header):
    document = json.loads(STORED.read_text()) | header
    if row:
        document["results"][0] |= row
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peaks": {"bytes_per_second": None, "flops_per_second": 1}}, "null.*bytes_per_second"),
        ({"card": None}, "null.*card"),
        ({"format": True}, "bool.*format"),
        ({"row": {"seconds": None}}, r"`seconds` and `failure`.*results\[0\]"),
        ({"row": {"seconds": "1e-3"}}, r"str.*results\[0\].seconds"),
        ({"row": {"seconds": float("nan")}}, r"results\[0\].seconds"),
        ({"row": {"ratio": None}}, "`ratio` is null"),
        ({"row": {"flops": 10**400}}, r"results\[0\].flops"),
        ({"row": {"kernels": [None]}}, r"null.*kernels\[0\]"),
        ({"row": {"peer_seconds": {"cuBLAS": None}}}, "null.*peer_seconds"),
    ],
)
def test_a_bad_figure_is_named(results, capsys, change, message):
    assert run("bench", "--from", changed(results, **change)) == 2
    assert re.search(message, capsys.readouterr().err)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.sampled_from([*json.loads(STORED.read_text())["results"][0]]),
    SCALARS | st.lists(SCALARS, max_size=1) | st.dictionaries(st.text(max_size=2), SCALARS),
)
def test_any_value_is_shown_or_refused_by_name(results, capsys, name, value):
    status = run("bench", "--from", changed(results, {name: value}))
    printed = capsys.readouterr()
    assert status == 0 or (status == 2 and name in printed.err)
    # A family's average is a line, and a changed op is a family of its own.
    assert printed.out.count("\n") <= 15 + len(value if isinstance(value, dict) else ())


@pytest.mark.filterwarnings("ignore:Glyph")
def test_escape_characters_stay_text(results, capsys):
    row = dict.fromkeys(("op", "workload", "best_peer"), HOSTILE)
    row |= {"kernels": [HOSTILE], "peer_failures": {HOSTILE: HOSTILE}}
    chart = results.with_name("chart.svg")
    assert run("bench", "--from", changed(results, row, card=HOSTILE), "--plot", chart) == 0
    assert capsys.readouterr().out.count(SHOWN) == 10
    assert "".join(ElementTree.parse(chart).getroot().itertext()).count(SHOWN) == 6


def test_too_many_results_are_not_drawn(results, capsys):
    changed(results, results=json.loads(STORED.read_text())["results"] * 300)
    assert run("bench", "--from", results, "--plot", results.with_name("chart.png")) == 2
    assert "up to 2,000 results, got 2,100" in capsys.readouterr().err


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """With a kernel and a tuning."""
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "cache"))
    cached_build("key", ".so", lambda path: path.write_text("code"), str)
    problem = Problem(HOSTILE, "backend", "op", "kernel", "call")
    store.user_tunings().add(store.Tuning(problem, {"tile": HOSTILE}, True, []))
    return tmp_path / "cache"


def test_a_tuning_is_shown_as_text(cache, capsys):
    assert run("cache") == 0
    assert capsys.readouterr().out.count(SHOWN) == 2


def test_clearing_removes_only_our_own_files(cache, tmp_path, capsys):
    (entry,), (tuning,) = (cache / "kernels-v1").iterdir(), (cache / "tunings-v1").iterdir()
    names = "kernels-v2/mine.py kernels-v1/mine.py kernels-v1/tmp_my_work/a tunings-v1/mine.json"
    mine = {*(cache / name for name in names.split()), entry / "notes", Path(f"{tuning}.bak")}
    mine.add(tmp_path / "elsewhere" / ("0" * 32))
    for path in (*mine, entry / "tmp12345678/partial"):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (cache / "kernels-v1" / ("f" * 32)).symlink_to(tmp_path / "elsewhere")
    assert run("cache", "clear") == 0
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == mine
    assert re.findall(r"removed (\d+)", capsys.readouterr().out) == ["1", "1"]


def test_a_model_too_deep_to_build_is_refused_at_once():
    command = [sys.executable, "-m", "tileops", "demo", "--random", "llama-3-8b"]
    done = subprocess.run([*command, "--layers", "100000000"], capture_output=True, timeout=60)
    assert done.returncode == 2 and b"--layers must be at most 1,000" in done.stderr
