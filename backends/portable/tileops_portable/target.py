"""What a kernel knows of the machine that will run its tile program."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tileops.backend import Call, Config, Kernel, Launcher, Profile

ProgramFactory = Callable[..., Any]
"""Takes a program's static arguments and traces it into a TileLang `PrimFunc`."""

HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Target(ABC):
    processors: int
    shared_bytes: int
    """The most shared memory that one block may use."""

    def has_rules(self) -> bool:
        """Whether the kernels' defaults need no tuning: they were measured on this kind of
        device, or it is a simulator."""
        return False

    def overlaps_launches(self) -> bool:
        """Whether a launch may start before the one that it depends on has ended."""
        return False

    def has_warpgroups(self) -> bool:
        """Whether four warps can multiply together, and read their right operand once for all."""
        return False

    def fp8_operands(self) -> str | None:
        """The dtype in which it multiplies e4m3 values, or None if it has no FP8. AMD's chips
        differ in their FP8 format, and bfloat16 holds every e4m3 value exactly."""
        return "bfloat16"

    def refusal(self) -> str | None:
        """Why no tile program can run on this device."""
        return None

    @abstractmethod
    def load(self, factory: ProgramFactory, **static: Any) -> Launcher:
        """Make `factory(**static)` callable on torch tensors, building it at most once."""

    def profile(self, loading: Callable[[], object]) -> Sequence[Profile]:
        """Describe the code of each program that `loading` loads."""
        return ()


class TileKernel(Kernel):
    """A kernel that runs a tile program on whichever target its backend has for the device."""

    deterministic = True
    dtypes: tuple[torch.dtype, ...] = HALF_DTYPES

    def __init__(self, target_of: Callable[[torch.device], Target]) -> None:
        self.target_of = target_of

    def decline(self, call: Call) -> str | None:
        dtype = call.tensors[self.arguments[0]].dtype
        if dtype not in self.dtypes:
            return f"it takes {' or '.join(map(str, self.dtypes))}, not {dtype}"
        for name, meta in call.tensors.items():
            if max(meta.shape, default=0) > MAX_EXTENT:
                return f"it takes dimensions up to {MAX_EXTENT}, and {name} is {list(meta.shape)}"
        return self.target_of(call.device).refusal()

    def has_rule_for(self, device: torch.device) -> bool:
        return self.target_of(device).has_rules()

    def profile(self, call: Call, config: Config) -> Sequence[Profile]:
        return self.target_of(call.device).profile(lambda: self.launcher(call, config))


# Indices along one dimension are int32, with room to round up to a tile; offsets are int64.
MAX_EXTENT = 2**31 - 2**20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def optional_dtype(call: Call, tensor: str) -> str | None:
    """The dtype of an optional input, or None if it was omitted."""
    return dtype_name(call.tensors[tensor].dtype) if tensor in call.tensors else None


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
