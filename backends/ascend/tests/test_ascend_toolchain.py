"""The toolchain command, with its downloads made up. `make test` runs the real one."""

import sys

import pytest

from tileops_ascend import toolchain
from tileops_ascend.simulator import layout

STEPS = ("_unpack_debian", "_unpack_wheels", "_install_gxx", "_build_runtime")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["toolchain"])


def test_an_interrupted_run_goes_on_from_its_last_whole_part(monkeypatch):
    started = []

    def step(*arguments):
        folder = arguments[-1]
        folder.mkdir()  # Fails unless the remains of an interrupted step are gone.
        started.append(folder.name.partition("-")[0])
        if len(started) == 3:
            raise KeyboardInterrupt

    for name in STEPS:
        monkeypatch.setattr(toolchain, name, step)
    with pytest.raises(SystemExit, match="run the command again"):
        toolchain.main()
    assert "python -m tileops_ascend.toolchain" in layout.probe()
    for _ in range(2):
        toolchain.main()
    assert started == ["debian", "wheels", "gxx", "gxx", "runtime"]
    assert layout.probe() is None


def test_a_missing_package_tool_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="dpkg is not on PATH"):
        toolchain.main()
    assert layout.probe() is not None
