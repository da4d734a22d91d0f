"""NVIDIA GPUs as targets of tile programs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from tilelang.contrib import nvcc

from tileops.backend import Launcher, Profile
from tileops_cuda import resources
from tileops_cuda.probe import OLDEST_CAPABILITY
from tileops_portable.compiler import CompiledTarget, on_device
from tileops_portable.target import ProgramFactory

ADA = (8, 9)
HOPPER = (9, 0)


@dataclass(frozen=True)
class CudaTarget(CompiledTarget):
    capability: tuple[int, int]
    device_index: int | None = None
    """The device to make current for each launch; None on a machine that has only one."""
    ampere_only: bool = False

    def description(self) -> dict[str, Any]:
        major, minor = self.capability
        return {"kind": "cuda", "arch": f"sm_{major}{minor}{'a' * (self.capability == HOPPER)}"}

    def toolchain(self) -> str:
        return str(nvcc.toolchain_stamp())

    def pass_configs(self) -> dict[str, Any]:
        # A program keeps to Ampere's instructions unless it asks for others. Hopper's programs name
        # theirs and their warps' roles outright, so nothing is left for the compiler to choose.
        return {
            "tl.disable_wgmma": True,
            "tl.disable_tma_lower": True,
            "tl.disable_warp_specialized": True,
        }

    def inspect(self, program: Any) -> Iterator[Profile]:
        arch = self.description()["arch"]
        return resources.profiles(self.compile(program), arch, self.pass_configs_for(program))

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
            return f"it needs sm_80 or later, and the device is {self.description()['arch']}"
        return None

    def load(self, factory: ProgramFactory, **static: Any) -> Launcher:
        return on_device(self.device_index, super().load(factory, **static))


@cache
def target_of(device: torch.device) -> CudaTarget:
    card = torch.cuda.get_device_properties(device)
    return CudaTarget(
        processors=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,
        capability=(card.major, card.minor),
        device_index=device.index if torch.cuda.device_count() > 1 else None,
    )


@cache
def ampere_target_of(device: torch.device) -> CudaTarget:
    return replace(target_of(device), ampere_only=True)
