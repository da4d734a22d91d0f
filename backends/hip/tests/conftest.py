"""Compile for AMD GPUs that are not here."""

import pytest

from tileops_hip import probe, toolchain
from tileops_hip.target import EMULATED
from tileops_portable import prover

if not probe.missing_host_tools():
    prover.load()  # As a first call would, before a test's module imports TileLang.


@pytest.fixture(scope="session")
def emulator(missing_toolchain):
    if reason := probe.missing_host_tools():
        missing_toolchain(reason)
    return EMULATED


@pytest.fixture
def rocm(emulator, missing_toolchain, monkeypatch):
    """The fetched compiler's folder, which stands for ROCm."""
    if toolchain._missing():
        missing_toolchain("there is no compiler for AMD GPUs; run python -m tileops_hip.toolchain")
    monkeypatch.setenv("ROCM_PATH", str(toolchain._folder()))
    return toolchain._folder()
