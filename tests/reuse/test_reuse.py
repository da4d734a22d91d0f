"""`make test` runs again just the tests that an edit can affect."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = "backends/toy/tileops_toy/rows/programs"
FILES = {
    ".gitignore": "build\nran\n__pycache__\n.*\n",
    "notes.md": "",
    f"{PROGRAMS}/shared.py": "",
    f"{PROGRAMS}/first.py": "from tileops_toy.rows.programs import shared\n",
    f"{PROGRAMS}/second.py": "",
    "launching.py": """
from tileops_core.steps.steps import Program, Steps
def launch(name):
    Steps().launch(Program(f"tileops_toy.rows.programs.{name}:program", ()))
""",
    "test_toys.py": """
import subprocess, sys, pytest
from launching import launch
@pytest.fixture(autouse=True)
def note(request):
    with open("ran", "a") as file:
        print(request.node.name, file=file)
@pytest.fixture(scope="module")
def made():
    launch("first")
def test_direct(): launch("first")
def test_other(): launch("second")
def test_fixture(made): pass
def test_fixture_again(made): pass
def test_child():
    subprocess.check_call([sys.executable, "-c", "from launching import *; launch('first')"])
def test_failing(): assert False
def test_skipped(): pytest.skip("for a reason")
@pytest.mark.reads_programs
def test_reader(): pass
""",
}


@pytest.mark.slow
def test_an_edit_reruns_what_it_can_affect(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run_after_editing(name):
        with open(tmp_path / name, "a") as file:
            file.write("# edited\n")
        (tmp_path / "ran").write_text("")
        command = [sys.executable, "-m", "pytest", "-p", "reuse_results", "-rs"]
        output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
        assert "1 failed, 6 passed, 1 skipped" in output and "for a reason" in output, output
        return {line.removeprefix("test_") for line in (tmp_path / "ran").read_text().split()}

    always, users = {"failing", "reader"}, {"direct", "fixture", "fixture_again", "child"}
    everything = always | users | {"other", "skipped"}
    assert run_after_editing("notes.md") == everything
    assert run_after_editing(f"{PROGRAMS}/second.py") == always | {"other"}
    assert run_after_editing(f"{PROGRAMS}/shared.py") == always | users
    assert run_after_editing("notes.md") == everything
