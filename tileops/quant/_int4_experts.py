"""One INT4 matrix of every expert."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tileops.quant._int4 import Int4Weight
from tileops_core.checks import FLOATS
from tileops_core.specs.int4 import packing

__all__ = ["Int4Experts"]


@dataclass(frozen=True, eq=False, repr=False)
class Int4Experts:
    """Matrices `[E, N, K]` for `moe`, each an `Int4Weight`. Make them with `stack`."""

    _codes: Tensor
    _scales: Tensor
    _k: int
    group_size: int
    """The columns that share a scale; at most K."""

    @classmethod
    def stack(cls, weights: Iterable[Int4Weight]) -> "Int4Experts":
        """Copy each expert's weight.

        They must be alike in shape and group size, with sizes that are multiples of 16. Those of a
        checkpoint with shuffled groups (`desc_act`) raise ValueError.
        """
        weights = list(weights)
        if not weights:
            raise ValueError("weights must hold at least 1 expert, got none")
        for number, weight in enumerate(weights):
            if not isinstance(weight, Int4Weight):
                raise TypeError(f"weights must be Int4Weights, got {type(weight).__name__}")
            if weight._order is not None:
                raise ValueError(f"experts cannot have shuffled groups, as number {number} has")
            if repr(weight) != repr(weights[0]):
                raise ValueError(f"experts must be alike, got {weights[0]} and {weight}")
        check_sizes(*weights[0].shape)
        codes, scales = (
            torch.stack([w._tensors()[n] for w in weights]) for n in ("codes", "scales")
        )
        return cls(codes, scales, weights[0].shape[1], weights[0].group_size)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The `[E, N, K]` matrices."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {FLOATS}, got {dtype!r}")
        _, n, k = self.shape
        experts = zip(self._codes, self._scales, strict=True)
        return torch.stack(
            [packing.dequantize(*each, None, n, k, self.group_size, dtype) for each in experts]
        )

    def to(self, device: torch.device | str | int) -> "Int4Experts":
        """The same experts on that device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"to() needs a device, got {device}; dequantize() takes a dtype")
        return replace(self, _codes=self._codes.to(device), _scales=self._scales.to(device))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._scales.shape[0], self._scales.shape[2], self._k))

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def __repr__(self) -> str:
        return (
            f"Int4Experts(shape={list(self.shape)}, group_size={self.group_size}, "
            f"device='{self.device}')"
        )


def check_sizes(*sizes: int) -> None:
    if any(size % packing.TILE_ROWS for size in sizes):
        raise ValueError(
            f"INT4 experts' sizes must be multiples of {packing.TILE_ROWS}, got {list(sizes)}"
        )
