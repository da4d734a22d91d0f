"""The fetching command, with made-up steps."""

import pytest

from tileops_hip import toolchain


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("sys.argv", ["toolchain"])


def test_a_rerun_redoes_only_the_interrupted_step(monkeypatch):
    made = []

    def step(folder):
        folder.mkdir()
        made.append(folder.name)
        if made == ["first", "second"]:
            raise KeyboardInterrupt

    monkeypatch.setattr(toolchain, "_STEPS", {"first": step, "second": step})
    with pytest.raises(SystemExit, match="run the command again"):
        toolchain.main()
    toolchain.main()
    toolchain.main()
    assert made == ["first", "second", "second"]


def test_a_missing_tool_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="micromamba is not on PATH"):
        toolchain.main()
