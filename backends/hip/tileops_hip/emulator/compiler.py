"""Build the source that is generated for an MI300X, for the CPU."""

from pathlib import Path
from typing import Any

from tileops.backend import Program
from tileops_hip import lowering
from tileops_hip.compiler import HipCompiler, plugin_digest, version_of
from tileops_hip.emulator.build import build_library, load_machine


class EmulatorCompiler(HipCompiler):
    def toolchain(self) -> str:
        return version_of("g++") + plugin_digest()

    def lower(self, traced: Any, target: Any) -> Any:
        return lowering.lower(traced, target, with_code_object=False)

    def export(self, compiled: Any, path: Path) -> None:
        build_library(compiled, compiled.kernel_source, path)

    def library(self, program: Program) -> Any:
        load_machine()
        return super().library(program)
