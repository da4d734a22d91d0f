"""NVIDIA GPUs as targets of tile programs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from tileops.backend import (
    BackendUnavailableError,
    Loaded,
    MissingProgramError,
    Program,
    UnsupportedError,
)
from tileops_cuda import bundles, toolkit
from tileops_cuda.bundle_wheel import wheel
from tileops_cuda.probe import OLDEST_CAPABILITY, arch_of, missing_compiler
from tileops_cuda.runtime import native
from tileops_cuda.runtime.library import Library, open_library
from tileops_portable import building
from tileops_portable.authoring import Target
from tileops_portable.probe import TILELANG

ADA = (8, 9)
HOPPER = (9, 0)
# What one block may use, from the table of compute capabilities in NVIDIA's programming guide.
_SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 7): 163, ADA: 99, HOPPER: 227}
_SHARED_KIB |= {(10, 0): 227, (10, 3): 227, (12, 0): 99, (12, 1): 99}
_USUAL_PROCESSORS = 132
# From a MIG slice to the largest card, with H20's, H100 PCIe's and A100's counts between.
_PROCESSORS = (14, 32, 60, 78, 108, 114, _USUAL_PROCESSORS, 148, 188)


@dataclass(frozen=True)
class CudaTarget(Target):
    compiler_class = "tileops_cuda.compiler:CudaCompiler"
    capability: tuple[int, int]
    device_index: int = 0
    ampere_only: bool = False

    @property
    def arch(self) -> str:
        return arch_of(self.capability) + "a" * (self.capability == HOPPER)

    def has_rules(self) -> bool:
        return self.capability == HOPPER

    def overlaps_launches(self) -> bool:
        return self.capability >= HOPPER and not self.ampere_only

    def has_warpgroups(self) -> bool:
        return self.capability == HOPPER and not self.ampere_only

    def fp8_operands(self) -> str | None:
        return "float8_e4m3fn" if self.capability >= ADA and not self.ampere_only else None

    def refusal(self) -> str | None:
        if self.capability < OLDEST_CAPABILITY:
            return f"it needs sm_80 or later, and the device is {self.arch}"
        return None

    def build_key(self) -> object:
        return self.arch, self.shared_bytes, toolkit.release(), TILELANG

    def load(self, program: Program) -> Loaded:
        library = _loaded.get((self, program)) or self._library(program)
        _loaded[self, program] = library
        bind = partial(library.bind, self.device_index)
        return Loaded(bind, library.contents.parameters, binds=True)

    def _library(self, program: Program) -> Library:
        if bundled := self._bundled(program):
            return open_library(bundled)
        if missing := missing_compiler(arch := arch_of(self.capability)):
            raise MissingProgramError(program.name, arch, missing)
        return building.built(self, program, open_library)

    def _bundled(self, program: Program) -> Path | None:
        return bundles.find(bundles.for_arch(arch_of(self.capability)), bundles.key_of(program))

    def needs_building(self, program: Program) -> bool:
        if (self, program) in _loaded or not building.is_own(self, program):
            return False
        if self._bundled(program) or missing_compiler(arch_of(self.capability)):
            return False
        return not building.is_indexed(self, program)

    def import_compiler(self) -> None:
        self.compiler()

    def build(self, program: Program) -> bytes:
        return building.built(self, program, Path.read_bytes)

    def alike(self) -> list["CudaTarget"]:
        """Cards of this architecture. Their numbers of SMs may lead a rule to other programs."""
        return [replace(self, processors=count) for count in _PROCESSORS]

    def bundle(self, programs: Sequence[Program], made_for: str) -> tuple[str, bytes]:
        own = (program for program in programs if building.is_own(self, program))
        binaries = {bundles.key_of(program): self.build(program) for program in own}
        binaries[bundles.RUNTIME] = native.built(Path.read_bytes)
        return wheel(binaries, arch_of(self.capability), made_for)


_loaded: dict[tuple[CudaTarget, Program], Library] = {}


@cache
def target_of(device: torch.device) -> CudaTarget:
    card: Any = torch.cuda.get_device_properties(device)  # Its stubs lack the opt-in limit.
    return CudaTarget(
        processors=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,
        capability=(card.major, card.minor),
        device_index=torch.cuda.current_device() if device.index is None else device.index,
    )


def cross_target(arch: str) -> CudaTarget | None:
    """For a name such as `sm_90`, with no device."""
    if not (found := re.fullmatch(r"sm_(\d+)(\d)a?", arch)):
        return None
    capability = int(found[1]), int(found[2])
    if capability not in _SHARED_KIB:
        known = ", ".join(map(arch_of, _SHARED_KIB))
        raise UnsupportedError(f"cannot compile for {arch}; the architectures are {known}")
    if missing := missing_compiler(arch):
        raise BackendUnavailableError(f"cannot compile for {arch}: {missing}")
    return CudaTarget(_USUAL_PROCESSORS, _SHARED_KIB[capability] << 10, capability)


@cache
def ampere_target_of(device: torch.device) -> CudaTarget:
    return replace(target_of(device), ampere_only=True)
