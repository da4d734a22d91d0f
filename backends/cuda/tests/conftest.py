"""Compile the CUDA kernels for cards that are not here."""

import io
import os
import subprocess
import sys
from dataclasses import dataclass, field
from functools import lru_cache
from importlib import metadata
from pathlib import Path

import pytest

from tileops.backend import Loaded
from tileops_cuda.runtime import library
from tileops_cuda.target import CudaTarget
from tileops_cuda.toolkit import include_folder, missing_host_compiler, missing_nvcc
from tileops_portable import prover

if not missing_host_compiler():
    prover.load()  # As a first call would, before a test's module imports TileLang.


@pytest.fixture(scope="session")
def nvcc(missing_toolchain):
    if reason := missing_nvcc():
        missing_toolchain(reason)


@pytest.fixture(scope="session")
def disassemble(nvcc, missing_toolchain, tmp_path_factory):
    """Turns a cubin into its instructions, or whatever else the option asks for."""
    tools = [
        file.locate()
        for package in ("nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm")
        for distribution in metadata.distributions(name=package)
        for file in distribution.files
        if file.parent.name == "bin"
    ]
    if len(tools) < 2:
        missing_toolchain('cuobjdump is not installed; run pip install -e ".[dev]"')

    path = tmp_path_factory.mktemp("cubin") / "kernel.cubin"

    @lru_cache(64)  # Many kernels launch the same programs.
    def run(cubin, option="-sass"):
        path.write_bytes(cubin)
        search = os.pathsep.join(str(Path(tool).parent) for tool in tools)
        command = ["cuobjdump", option, path]
        return subprocess.check_output(command, env={"PATH": search}, text=True)

    return run


@pytest.fixture
def compiling_target(nvcc, monkeypatch):
    """Makes a target that keeps each program's cubin, and launches nothing."""
    from tilelang.cache.cuda_binary_cache import CUDABinaryCache

    monkeypatch.setattr(CUDABinaryCache, "load", lambda *_: None)

    @dataclass(frozen=True)
    class Compiling(CudaTarget):
        binaries: list = field(default_factory=list, compare=False)

        def load(self, program):
            card = CudaTarget(self.processors, self.shared_bytes, self.capability)
            self.binaries.append(library.read(io.BytesIO(card.build(program)))[1])
            return Loaded(lambda **arguments: None)

    return Compiling


@pytest.fixture(scope="session")
def with_mock_driver(nvcc, tmp_path_factory):
    """Runs a script in a process whose libcuda.so.1 is `mock_driver.c`, and gives what it prints.

    There the backend `mock` is `cuda` on an H100, but for CPU tensors.
    """
    folder, here = tmp_path_factory.mktemp("driver"), Path(__file__).parent
    options = ["-xc", "-shared", "-fPIC", f"-I{include_folder()}", "-o", folder / "libcuda.so.1"]
    subprocess.check_call(["g++", *options, here / "mock_driver.c"])

    def run(script, **variables):
        # Unbuffered, so that Python's lines and the driver's keep their order.
        command = [sys.executable, "-uc", (here / "mock_backend.py").read_text() + script]
        settings = os.environ | {"LD_LIBRARY_PATH": str(folder)} | variables
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
