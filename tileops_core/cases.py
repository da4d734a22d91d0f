"""The calls that a spec offers to the conformance suite and to the benchmark."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from functools import cache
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

    def shuffled(self, count: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randperm(count, device=self.device, generator=self._generator).to(dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Whole numbers in `low..high`, whose products and sums float32 holds exactly."""
        values = torch.randint(low, high + 1, shape, device=self.device, generator=self._generator)
        return values.to(self.dtype)


def _poison(tensor: Tensor) -> float:
    return torch.nan if tensor.is_floating_point() else -1


def misaligned(tensor: Tensor) -> Tensor:
    """A contiguous copy that starts one element past a 16-byte boundary."""
    buffer = tensor.new_full([tensor.numel() + 1], _poison(tensor))
    return buffer[1:].view(tensor.shape).copy_(tensor)


def amid_poison(tensor: Tensor, margin: int = 8) -> Tensor:
    """A copy with NaN on both sides of its last two dimensions, and of the first."""
    padded = {0, max(tensor.dim() - 2, 0), tensor.dim() - 1}
    margins = [margin if dim in padded else 0 for dim in range(tensor.dim())]
    sides = list(zip(tensor.shape, margins, strict=True))
    buffer = tensor.new_full([size + 2 * side for size, side in sides], _poison(tensor))
    return buffer[tuple(slice(side, side + size) for size, side in sides)].copy_(tensor)


def every_other(tensor: Tensor) -> Tensor:
    """A copy whose last stride is 2, with NaN in between."""
    return torch.stack([tensor, torch.full_like(tensor, _poison(tensor))], -1)[..., 0]


def first_repeated(tensor: Tensor) -> Tensor:
    """A view whose first stride is 0."""
    return tensor[:1].expand_as(tensor)


def column_major(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT


def heads_first(tensor: Tensor) -> Tensor:
    """A copy of `[..., S, H, D]` that lies in memory as `[..., H, S, D]`."""
    return tensor.transpose(-3, -2).contiguous().transpose(-3, -2)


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
    IN_PLACE = auto()
    CONFIGS = auto()
    REPEATABILITY = auto()
    BATCH_INVARIANCE = auto()
    VALUE_CHECK = auto()
    BOUNDS = auto()
    CONTAINMENT = auto()
    COMPILE_STORM = auto()
    TRACING = auto()
    STREAMS = auto()


OUT_OF_RANGE = Check.VALUE_CHECK | Check.BOUNDS
"""For a call that must fail."""


class Known(NamedTuple):
    """A part of an output whose value is known without the reference."""

    output: str
    value: float | Callable[[dict[str, Any]], Tensor]
    """A number, or a function of the arguments."""
    index: Any = ...


class Excerpt(NamedTuple):
    """A smaller call, whose results are parts of a larger one's."""

    arguments: dict[str, Any]
    places: Mapping[str, Any]
    """The index of each output in the larger call's, and of each input that was cut."""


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
    excerpts: Callable[[dict[str, Any]], Iterable[Excerpt]] | None = None
    """Takes the place of `batched` where a slice of the first dimension will not do."""
    unused: tuple[str, ...] = ()
    """The outputs that no gradient flows back through."""
    constant_sum: bool = False
    """The gradient of the outputs' sum is nothing but rounding, and so is not compared."""
    gives_nan: bool = False
    """The outputs must be NaN just where the reference's are. Otherwise NaN always fails."""
    overflows: bool = False
    """Plain PyTorch overflows on the way to a result that fits. In place of its error, the
    tolerance takes that of the exact result with two roundings."""
    cancels: bool = False
    """Its gradients are small differences of large terms, which only a wider dtype can judge. So
    it does not run in float64."""
    hardware: bool = False
    """Too large for a CPU. A `huge` case always is."""

    @property
    def is_large(self) -> bool:
        return self.hardware or self.kind == "huge"


def backward_only(cases: Iterable[Case], after: Callable[[Arguments], Arguments]) -> Iterator[Case]:
    """A forward's cases for its backward spec, with the checks that gradients do not reach.

    `after` turns a forward call into the backward call that follows it.
    """
    direct = Check.CONFIGS | Check.COMPILE_STORM | Check.STREAMS | Check.TRACING
    for case in cases:
        if checks := case.checks & direct:
            later = [after(call) for call in case.then]
            yield replace(case, arguments=after(case.arguments), then=later, checks=checks)


def compiled_peer(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under torch.compile, which is not imported until the first call."""

    @cache
    def compiled() -> Callable[..., Any]:
        return torch.compile(function, dynamic=False)

    return lambda **arguments: compiled()(**arguments)


@dataclass(frozen=True)
class Workload:
    """One timed call."""

    name: str
    arguments: Arguments
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Other libraries' versions, called with the same arguments; each returns the first output."""
    floor: float | None = None
    """The least acceptable speed, in `floor_unit`."""
    floor_unit: Literal["peer", "copy", "TFLOP/s"] = "peer"
    """The best peer's time over ours, a share of the copy bandwidth, or a rate."""
    backend: str = "cuda"
    """The backend that the peers and the floor are meant for."""
    rivals: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Peers that do the same job by another formula, so that their results are not checked."""
    recorded: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Peers that must be built from source: their seconds, by the name of the card."""
    host: bool = False
    """Time the CPU's part of a warm eager call instead of the device's."""
    backward: bool = False
    """Time the gradients of all that the call returns, eagerly, instead of the call."""
    for_peers: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Puts the arguments in the form that the peers need, off the clock."""
    compared: Callable[[dict[str, Any], Tensor], Tensor] | None = None
    """From the arguments and an output, what must agree, if peers may differ in the rest."""
    fp8: bool = False
    """Its products are in FP8, whose peak is twice that of bfloat16."""
