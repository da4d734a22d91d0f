"""Build a program's generated source for the CPU, and launch it on the simulated chip."""

import ctypes
import re
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tileops.backend import Loaded, Program, no_fork
from tileops_ascend.simulator.compiler import lower
from tileops_ascend.simulator.layout import Toolchain
from tileops_ascend.simulator.type_check import type_check
from tileops_ascend.target import Library, Target

# CANN's compiler builds a kernel once for each kind of core, and has its own launch syntax.
_REWRITES = (
    (r"#include .*\n", ""),
    (r"#if defined\(__DAV_C220_CUBE__\)", "if (machine::is_cube()) {"),
    (r"#if defined\(__DAV_C220_VEC__\)", "if (!machine::is_cube()) {"),
    (r"#endif", "}"),
    (r"(\w+)<<<(.*), nullptr, stream>>>(\(.*\));", r"machine::launch(\2, [=] { \1\3; });"),
    (r"(\w+)\.SetValue\(", r"pto::store_scalar(\1, "),
    (r"(\w+)\.GetValue\(", r"pto::load_scalar(\1, "),
)
# With the C++ library's debugging information, each kernel would take 10 MB.
_LINK = ("-shared", "-static-libstdc++", "-static-libgcc", "-Wl,-Bsymbolic,--strip-debug")


def build(source: str, library: Path, compiler: Sequence[str | Path] = ()) -> None:
    """`compiler` brings in the instructions and the machine: by default, the simulator's."""
    toolchain = Toolchain()
    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source)
    inputs = [f"--include={toolchain.runtime}/instructions.h", f"{toolchain.runtime}/machine.o"]
    command = [*(compiler or [*toolchain.cxx, *inputs]), "-x", "c++", "-", *_LINK, "-o", library]
    done = subprocess.run(list(map(str, command)), input=source, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the simulator's build failed:\n{done.stderr[:6000]}")


class Simulator(Target):
    def __init__(self, cores: int = 3) -> None:
        """Few cores, so that even a small call gives each several turns of its loop."""
        super().__init__()
        self._cores = cores
        self._running = threading.Lock()
        self.stand_in: Target | None = None
        """It gets the launches instead, while it is set."""

    def load(self, program: Program) -> Loaded:
        own = super().load(program).function

        def launch(**values: Any) -> None:
            (self.stand_in.load(program).function if self.stand_in else own)(**values)

        return Loaded(launch)

    def cores(self, device: torch.device) -> int:
        return self._cores

    def toolchain(self) -> str:
        runtime = Toolchain().runtime
        return f"{runtime.parent.name} {runtime.name} {Toolchain.MACHINE}"

    def compile(self, program: str, static: Mapping[str, Any], library: Path) -> None:
        type_check(source := lower(program, static))
        build(source, library)

    def run(
        self, library: Library, arguments: Sequence[Any], tensors: Mapping[str, Tensor]
    ) -> None:
        fault = library.handle.machine_fault
        fault.restype = ctypes.c_char_p
        with no_fork(), self._running:
            for name, tensor in tensors.items():
                reach = zip(tensor.shape, tensor.stride(), strict=True)
                span = 1 + sum((size - 1) * step for size, step in reach)
                library.handle.machine_map(
                    ctypes.c_void_p(tensor.data_ptr()),
                    ctypes.c_int64(span * tensor.element_size()),
                    name in library.workspaces,
                )
            library.call(*arguments, None)
            if message := fault():
                raise RuntimeError(f"{library.name} is faulty: {message.decode()}")


SIMULATOR = Simulator()
