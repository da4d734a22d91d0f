"""The ranges in which a call's lengths and indices must lie, and the two ways to enforce them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.torch_private import assert_async


class Bound(NamedTuple):
    """Each entry of the argument `name` lies within `low..high`. Making one reads no value."""

    name: str
    values: Tensor | None
    """None for an optional argument that was left out."""
    low: float | Tensor
    high: float | Tensor
    where: Tensor | None = None
    """The entries that count; all of them by default."""

    def violated(self) -> Tensor:
        assert self.values is not None
        # A limit may be past what int32 or float16 holds. NaN is outside every range.
        values = self.values.float() if self.values.is_floating_point() else self.values.long()
        outside = ~((values >= self.low) & (values <= self.high))
        return outside if self.where is None else outside & self.where


def ascending(name: str, ends: Tensor, total: int) -> Bound:
    """For cumulative lengths: each is at least the one before it, and at most the total."""
    return Bound(name, ends, F.pad(ends, (1, 0))[:-1], total)


def raise_if_outside(bounds: Iterable[Bound]) -> None:
    """Raise ValueError for the first entry that is out of range. It waits for the device."""
    for bound in bounds:
        if bound.values is None or not (violated := bound.violated()).any():
            continue
        index = violated.nonzero()[0].tolist()
        low, high, found = (
            torch.as_tensor(x).expand_as(violated)[*index].item()
            for x in (bound.low, bound.high, bound.values)
        )
        raise ValueError(f"{bound.name}{index or ''} must be within {low}..{high}, got {found}")


def assert_on_device(op: str, bounds: Iterable[Bound]) -> None:
    """Queue a device-side assertion for each bound, with no wait."""
    for bound in bounds:
        if bound.values is not None and bound.values.numel():
            assert_async(~bound.violated().any(), out_of_range(op, bound.name))


def out_of_range(op: str, argument: str) -> str:
    """The message of a device-side assertion."""
    return f"tileops.{op}: {argument} has a value out of range"
