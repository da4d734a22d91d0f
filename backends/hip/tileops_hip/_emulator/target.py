"""An MI300X's compute units, on the CPU."""

from pathlib import Path
from typing import Any

from tileops_hip import _lowering
from tileops_hip._emulator.build import build_library, load_machine
from tileops_hip._probe import LDS_BYTES
from tileops_hip._target import HipTarget, plugin_digest, version_of
from tileops_portable.target import ProgramFactory


class EmulatedTarget(HipTarget):
    def has_rules(self) -> bool:
        return True

    def toolchain(self) -> str:
        return version_of("g++") + plugin_digest()

    def lower(self, program: Any, target: Any) -> Any:
        return _lowering.lower(program, target, with_code_object=False)

    def export(self, compiled: Any, path: Path) -> None:
        build_library(compiled, compiled.kernel_source, path)

    def library(self, factory: ProgramFactory, **static: Any) -> Any:
        load_machine()
        return super().library(factory, **static)


# A small GPU, so that test-sized calls reach the configurations that large calls get on a real one.
EMULATED = EmulatedTarget(processors=8, shared_bytes=LDS_BYTES["gfx942"], chip="gfx942")
