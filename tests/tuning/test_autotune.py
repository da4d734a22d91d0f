"""When a call is tuned, and what it then runs."""

import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tileops
from tileops.cli import main
from tileops.functional import add_rms_norm, rms_norm, topk_indices, write_cache_
from tileops_core.plan import record_calls
from tileops_core.tuning import search
from tileops_core.tuning.background import BACKGROUND

pytestmark = pytest.mark.slow


@pytest.fixture
def run(moody):
    """Makes a checked call, and says which candidate served it and how many tunings it took. If it
    has started work in the background, it is made again after that."""

    def run(eps=moody.PLAIN, rows=5, backend="moody", x=None, patient=True):
        x = torch.randn(rows, 64) if x is None else x
        before = tileops.cache_info().tunings
        with tileops.use_backend(backend):
            torch.testing.assert_close(rms_norm(x, eps=eps), F.rms_norm(x, [64], eps=eps))
            if patient and BACKGROUND:
                BACKGROUND.finish()
                torch.testing.assert_close(rms_norm(x, eps=eps), F.rms_norm(x, [64], eps=eps))
        return moody.launched[-1], tileops.cache_info().tunings - before

    return run


def stored(folder):
    (path,) = folder.glob("*.json")
    return json.loads(path.read_text())


def test_an_unknown_device_is_tuned_once_for_similar_sizes(run):
    with record_calls() as served:
        found = [run(rows=rows) for rows in (5, 5, 8, 9)]
    assert found == [("quick", 1), ("quick", 0), ("quick", 0), ("quick", 1)]
    assert sum(served.values()) == 6


def test_no_call_waits_for_a_candidate_to_compile_and_the_winner_takes_over(run, moody, tunings):
    gate, compiles = tunings.with_name(moody.GATE), tileops.cache_info().compiles
    gate.touch()
    try:
        found = [run(moody.HELD_BACK, rows, patient=False) for rows in (5, 5, 6, 5)]
        assert found == [("slow", 0)] * 4 and not any(each.done() for each in BACKGROUND.values())
    finally:
        gate.unlink()
    BACKGROUND.finish()
    found = [run(moody.HELD_BACK, rows, patient=False) for rows in (5, 6)]
    assert found == [("held", 1), ("held", 0)]
    assert tileops.cache_info().compiles - compiles <= 1  # The default, at most.


def test_a_process_ends_without_waiting_for_its_candidates(moody, tunings):
    (gate := tunings.with_name(moody.GATE)).touch()
    script = (
        "import torch, tileops\n"
        "tileops.set_backend('moody')\n"
        f"tileops.functional.rms_norm(torch.randn(6, 64), eps={moody.NEVER_BUILT})"
    )
    try:
        subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    finally:
        gate.unlink()


def test_a_compositions_part_is_tuned_as_its_own_op(moody, run):
    x, residual = torch.randn(2, 5, 64)
    with tileops.use_backend("moody"):
        add_rms_norm(x, residual, None, eps=moody.PLAIN)
        BACKGROUND.finish()
        out, _ = add_rms_norm(x, residual, None, eps=moody.PLAIN)
    torch.testing.assert_close(out, F.rms_norm(x + residual, [64], eps=moody.PLAIN))
    assert moody.launched[-1] == "quick" and run() == ("quick", 0)


def test_an_unused_page_id_does_not_rule_a_candidate_out(moody, recwarn):
    scores = torch.cat([torch.full((8,), -torch.inf), torch.arange(8.0)])[None]
    table = torch.tensor([[-1, 3]], dtype=torch.int32)
    before = tileops.cache_info().tunings
    with tileops.use_backend("interpreter"), tileops.autotune():
        assert topk_indices(scores, 2, block_table=table, page_size=8).tolist() == [[30, 31]]
    assert tileops.cache_info().tunings == before + 1
    assert not [warning for warning in recwarn if "left out" in str(warning.message)]


def test_a_norms_leading_dimensions_count_as_rows(run):
    assert [run(x=torch.randn(*rows, 64)) for rows in ((2, 4), (8,))] == [
        ("quick", 1),
        ("quick", 0),
    ]


def test_a_second_process_neither_compiles_nor_tunes(run):
    run()
    script = (
        "import torch, tileops, tileops_moody\n"
        "tileops.set_backend('moody')\n"
        "with tileops.autotune(): tileops.functional.rms_norm(torch.randn(6, 64))\n"
        "print(*tileops_moody.launched, *tileops.cache_info())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "quick 0 1 0\n"


def test_an_endless_budget(run):
    with tileops.autotune(budget=float("inf")):
        assert run() == ("quick", 1)


def test_a_rule_stands_until_the_user_tunes(run, forget):
    assert run(backend="ruled") == ("slow", 0)
    with tileops.autotune():
        assert run(backend="ruled") == ("quick", 1)
    forget()
    assert run(backend="ruled") == ("quick", 0)


def test_the_block_covers_other_threads_and_each_call_is_tuned_once(run, tunings):
    before = tileops.cache_info().tunings
    with tileops.autotune(), ThreadPoolExecutor(8) as threads:
        moods = [mood for mood, _ in threads.map(lambda _: run(backend="ruled"), range(8))]
    assert (moods, tileops.cache_info().tunings - before) == (["quick"] * 8, 1)


def test_the_variable_stops_only_tuning_that_nobody_asked_for(run, monkeypatch, forget):
    monkeypatch.setenv("TILEOPS_AUTOTUNE", "0")
    assert run() == ("slow", 0)
    with tileops.autotune():
        assert run() == ("quick", 1)
    forget()
    assert run() == ("quick", 0)
    monkeypatch.setenv("TILEOPS_AUTOTUNE", "never")
    with pytest.raises(ValueError, match="TILEOPS_AUTOTUNE must be 0 or 1, got 'never'"):
        run(rows=100)


def test_a_capture_puts_tuning_off(run, monkeypatch):
    with monkeypatch.context() as capture, tileops.autotune():
        capture.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
        assert run() == ("slow", 0)
    assert run() == ("quick", 1)


def test_a_deterministic_call_ignores_tuning(run):
    run()
    torch.use_deterministic_algorithms(True)
    try:
        assert run() == ("slow", 0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_winning_default_is_stored_as_no_choice(run, moody, tunings):
    assert run(moody.BEST_FIRST) == ("quick", 1)
    assert stored(tunings)["config"] is None


def test_a_dummy_call_judges_nothing(run):
    assert run(x=torch.zeros(5, 64)) == ("slow", 0)


def test_faulty_candidates_lose_however_quick(run, moody, tunings):
    with pytest.warns(UserWarning, match="moody_norm left out"):
        assert run(moody.FAULTY) == ("fair", 1)
    differs = "its result differs from the default's"
    assert {trial["config"]["mood"]: trial["rejected"] for trial in stored(tunings)["trials"]} == {
        "slow": None,
        "wrong": differs,
        "one_wrong": differs,
        "idle": differs,
        "crashes": "it crashed (status 7)",
        "raises": "RuntimeError: an illegal address",
        "unbuildable": "RuntimeError: too much shared memory",
        "fair": None,
    }


def test_a_hanging_candidate_never_runs_here(run, moody, monkeypatch):
    monkeypatch.setattr(search, "HANG_SECONDS", 0.5)
    with pytest.warns(UserWarning, match="'hangs'.*did not finish in time"):
        assert run(moody.HANGING) == ("slow", 1)


def test_a_tuning_cut_short_is_finished_on_request(run, moody, forget):
    with pytest.warns(UserWarning, match="budget ran out"), tileops.autotune(budget=0.5):
        assert [run(moody.SLOW_TO_BUILD, rows) for rows in (5, 6)] == [("slow", 1), ("slow", 0)]
    forget()
    assert run(moody.SLOW_TO_BUILD) == ("slow", 0)
    with tileops.autotune():
        assert run(moody.SLOW_TO_BUILD) == ("laborious", 1)


def test_an_in_place_op_runs_once(moody):
    pool, before = torch.zeros(2, 4, 2, 8), tileops.cache_info().tunings
    for _ in range(2):  # One starts the tuning, and one ends it.
        with tileops.use_backend("moody"):
            write_cache_(pool[:, :, 1], torch.ones(2, 8), torch.tensor([1, 6]))
        BACKGROUND.finish()
    expected = torch.zeros_like(pool)
    expected[0, 1, 1] = expected[1, 2, 1] = 2
    assert torch.equal(pool, expected)
    assert tileops.cache_info().tunings == before + 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:50],
        lambda text: b"[]",
        lambda text: b"\xff\x00" * 9 + b"\xd8",
        lambda text: text.replace(b'"config": {', b'"config": 5, "x": {', 1),
        lambda text: text.replace(b"rms_norm", b"gemm"),
    ],
)
def test_a_damaged_file_is_reported_and_rebuilt(run, tunings, forget, capsys, damage):
    with tileops.autotune():
        run(backend="ruled")
    (path,) = tunings.glob("*.json")
    path.write_bytes(damage(path.read_bytes()))
    forget()
    assert main(["cache"]) == 0 and f"{path} is damaged" in capsys.readouterr().out
    with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
        assert run(backend="ruled") == ("quick", 1)
    assert stored(tunings)["config"]["mood"] == "quick"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens_however_it_was_saved(run, tunings, encoding):
    text = """{"format_version": 1, "device": "cpu", "backend": "ruled", "op": "rms_norm",\r
        "kernel": "moody_norm", "call": "x=float32[8,64] eps=float weight_offset=float",\r
        "config": {"mood": "slower", "pause": 0.04}, "complete": true, "trials": []}"""
    tunings.mkdir(exist_ok=True)
    (tunings / "467f5c2a9ea17235526a50e36c2b4cc6.json").write_text(text, encoding)
    assert run(backend="ruled") == ("slower", 0)


def test_a_read_only_folder_keeps_the_choice_in_memory(run, monkeypatch, tunings):
    make_folder = os.mkdir

    # Permissions would not stop root.
    def refuse(path, *arguments):
        if Path(path).is_relative_to(tunings):
            raise OSError(errno.EROFS, "Read-only file system")
        make_folder(path, *arguments)

    monkeypatch.setattr(os, "mkdir", refuse)
    with pytest.warns(UserWarning, match="cannot store tunings.*Read-only"):
        assert [run(rows=5), run(rows=6)] == [("quick", 1), ("quick", 0)]


def test_the_cache_command_shows_and_clears(run, shared_cache, capsys):
    run()
    (notes := shared_cache / "tunings-very-old").mkdir()
    assert main(["cache"]) == 0
    shown = capsys.readouterr().out
    assert "1 tunings" in shown and "mood=quick pause=0" in shown and "float32[8,64]" in shown
    assert main(["cache", "clear", "--only", "tunings"]) == 0
    assert sorted(shared_cache.iterdir()) == [shared_cache / "kernels-v1", notes]
    assert main(["cache", "clear"]) == 0
    assert [*shared_cache.iterdir()] == [notes]


@pytest.mark.parametrize("budget", [0, -1, float("nan"), "60", None])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises((TypeError, ValueError), match="budget must be"):
        tileops.autotune(budget=budget).__enter__()
