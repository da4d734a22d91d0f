"""NVIDIA GPUs as targets of tile programs."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from tileops.backend import BackendUnavailableError, UnsupportedError
from tileops_cuda.probe import OLDEST_CAPABILITY, missing_host_compiler, missing_nvcc
from tileops_portable import missing_tilelang
from tileops_portable.authoring import Target

ADA = (8, 9)
HOPPER = (9, 0)
# What one block may use, from the table of compute capabilities in NVIDIA's programming guide.
_SHARED_KIB = {(8, 0): 163, (8, 6): 99, ADA: 99, HOPPER: 227, (10, 0): 227, (12, 0): 99}
_USUAL_PROCESSORS = 132


@dataclass(frozen=True)
class CudaTarget(Target):
    compiler_class = "tileops_cuda.compiler:CudaCompiler"
    capability: tuple[int, int]
    device_index: int | None = None
    """The device to make current for each launch; None on a machine that has only one."""
    ampere_only: bool = False

    @property
    def arch(self) -> str:
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' * (self.capability == HOPPER)}"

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


@cache
def target_of(device: torch.device) -> CudaTarget:
    card: Any = torch.cuda.get_device_properties(device)  # Its stubs lack the opt-in limit.
    return CudaTarget(
        processors=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,
        capability=(card.major, card.minor),
        device_index=device.index if torch.cuda.device_count() > 1 else None,
    )


def cross_target(arch: str) -> CudaTarget | None:
    """For a name such as `sm_90`, with no device."""
    if not (found := re.fullmatch(r"sm_(\d+)(\d)a?", arch)):
        return None
    capability = int(found[1]), int(found[2])
    if capability not in _SHARED_KIB:
        known = ", ".join(f"sm_{major}{minor}" for major, minor in _SHARED_KIB)
        raise UnsupportedError(f"cannot compile for {arch}; the architectures are {known}")
    if missing := missing_nvcc() or missing_host_compiler() or missing_tilelang():
        raise BackendUnavailableError(f"cannot compile for {arch}: {missing}")
    return CudaTarget(_USUAL_PROCESSORS, _SHARED_KIB[capability] << 10, capability)


@cache
def ampere_target_of(device: torch.device) -> CudaTarget:
    return replace(target_of(device), ampere_only=True)
