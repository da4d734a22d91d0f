"""The calls that a spec offers to the conformance suite and to the benchmark."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


class Inputs:
    """Makes seeded tensors of the dtype and on the device under test."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int = 0) -> None:
        self.dtype = dtype
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(
            shape, dtype=dtype or self.dtype, device=self.device, generator=self._generator
        )

    def lengths(self, values: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)


Arguments = Callable[[Inputs], dict[str, Any]]


@dataclass(frozen=True)
class Case:
    """One call that every backend must get right."""

    name: str
    arguments: Arguments


@dataclass(frozen=True)
class Workload:
    """One timed call."""

    name: str
    arguments: Arguments
    peers: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    """Other libraries' versions, called with the same arguments; each returns the first output."""
    floor: float | None = None
    """The least acceptable ratio of the best peer's time to ours."""
    backend: str = "cuda"
    """The backend that the peers and the floor are meant for."""
    host: bool = False
    """Time the CPU's part of a warm eager call instead of the device's."""
