"""The calls that a spec offers to the conformance suite and to the benchmark."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Literal, NamedTuple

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

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Whole numbers in `low..high`, whose products and sums float32 holds exactly."""
        values = torch.randint(low, high + 1, shape, device=self.device, generator=self._generator)
        return values.to(self.dtype)


def misaligned(tensor: Tensor) -> Tensor:
    """A contiguous copy that starts one element past a 16-byte boundary."""
    buffer = tensor.new_full([tensor.numel() + 1], torch.nan if tensor.is_floating_point() else -1)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def amid_poison(tensor: Tensor, margin: int = 8) -> Tensor:
    """A copy with NaN on both sides of its last two dimensions, and of the first."""
    padded = {0, max(tensor.dim() - 2, 0), tensor.dim() - 1}
    margins = [margin if dim in padded else 0 for dim in range(tensor.dim())]
    sides = list(zip(tensor.shape, margins, strict=True))
    buffer = tensor.new_full([size + 2 * side for size, side in sides], torch.nan)
    return buffer[tuple(slice(side, side + size) for size, side in sides)].copy_(tensor)


def every_other(tensor: Tensor) -> Tensor:
    """A copy whose last stride is 2, with NaN in between."""
    return torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0]


Arguments = Callable[[Inputs], dict[str, Any]]


def viewed(arguments: Arguments, view: Callable[[Tensor], Tensor], *names: str) -> Arguments:
    """The same call with `view` applied to the named tensors."""
    return lambda make: {n: view(x) if n in names else x for n, x in arguments(make).items()}


Kind = Literal[
    "basic", "ragged", "extreme", "no_keys", "empty", "poison", "views", "huge", "bad_values"
]
HALVES = (torch.bfloat16, torch.float16)


class Check(Flag):
    """What the suite does with a case. Each has a test of its name in `tileops_conformance`."""

    VALUES = auto()
    GRADIENTS = auto()
    CONFIGS = auto()
    REPEATABILITY = auto()
    BATCH_INVARIANCE = auto()
    VALUE_CHECK = auto()
    COMPILE_STORM = auto()
    TRACING = auto()
    STREAMS = auto()


class Known(NamedTuple):
    """A part of an output whose value is known without the reference."""

    output: str
    value: float | Callable[[dict[str, Any]], Tensor]
    """A number, or a function of the arguments."""
    index: Any = ...


@dataclass(frozen=True)
class Case:
    """One call that every backend must get right."""

    kind: Kind
    name: str
    arguments: Arguments
    checks: Check = Check.VALUES
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)
    known: Sequence[Known] = ()
    then: Sequence[Arguments] = ()
    """Later calls: other sizes for `COMPILE_STORM` and `TRACING`, other values for `STREAMS`."""
    batched: tuple[str, ...] = ()
    """The inputs that share the outputs' first dimension, for `BATCH_INVARIANCE` and `huge`."""
    hardware: bool = False
    """Too large for a CPU. A `huge` case always is."""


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
