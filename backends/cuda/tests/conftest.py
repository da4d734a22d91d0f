"""Compile the CUDA kernels for cards that are not here."""

import os
import subprocess
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest

from tileops.backend import cached_build
from tileops_cuda.probe import missing_nvcc
from tileops_cuda.target import CudaTarget


@pytest.fixture(scope="session")
def nvcc(missing_toolchain):
    if reason := missing_nvcc():
        missing_toolchain(reason)


@pytest.fixture
def disassemble(nvcc, missing_toolchain, tmp_path):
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

    def run(cubin, option="-sass"):
        path = tmp_path / "kernel.cubin"
        path.write_bytes(cubin)
        search = os.pathsep.join(str(Path(tool).parent) for tool in tools)
        command = ["cuobjdump", option, path]
        return subprocess.check_output(command, env={"PATH": search}, text=True)

    return run


@pytest.fixture
def compiling_target(nvcc, monkeypatch):
    """Makes a target that keeps each program's cubin, and launches nothing."""
    from tilelang.cache.cuda_binary_cache import CUDABinaryCache

    from tileops_cuda.compiler import CudaCompiler

    compiled = []
    monkeypatch.setattr(CUDABinaryCache, "load", lambda *_: None)
    monkeypatch.setattr(CUDABinaryCache, "save", lambda key, form, binary: compiled.append(binary))

    class CubinCompiler(CudaCompiler):
        def build(self, traced, path):
            self.compile(traced)
            path.write_bytes(compiled.pop())

        def load(self, program):
            traced = self.trace(program)
            build = partial(self.build, traced)
            cubin = cached_build(self.program_key(traced), ".cubin", build, Path.read_bytes)
            self.target.binaries.append(cubin)
            return lambda *arguments: None

    @dataclass(frozen=True)
    class Compiling(CudaTarget):
        binaries: list = field(default_factory=list)

        def compiler(self):
            return CubinCompiler(self)

    return Compiling
