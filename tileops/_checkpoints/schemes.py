"""The ways in which checkpoints store one linear layer's weight."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.layers._quantized import FP8Linear, Int4Linear, QuantizedLinear, scale_shape
from tileops.quant._int4 import Int4Weight, columns_in_group
from tileops_core.checks import FLOATS, FP8, INDICES
from tileops_core.specs.int4.packing import nibbles

_WORDS = (torch.int32,)
_FP8_SCALES = (*FLOATS, torch.float8_e8m0fnu, torch.uint8)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    optional: bool = False


class Scheme(ABC):
    """For a weight of `[n, k]`. Tensors go by their names within the module."""

    name: str

    @abstractmethod
    def stored(self, n: int, k: int) -> dict[str, Stored]: ...

    @abstractmethod
    def empty(self, n: int, k: int, **options: Any) -> QuantizedLinear:
        """`options` are `torch.nn.Linear`'s."""

    @abstractmethod
    def state(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        """What that layer loads, less its bias, from tensors that fit `stored`."""


@dataclass(frozen=True)
class Float8(Scheme):
    scale: str
    """The scales' name."""
    per_channel: bool = False
    pow2_scale: bool = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return "FP8 with a scale for each channel" if self.per_channel else "block FP8"

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        scales = Stored(scale_shape(n, k, self.per_channel), _FP8_SCALES)
        return {"weight": Stored((n, k), (FP8,)), self.scale: scales}

    def empty(self, n: int, k: int, **options: Any) -> FP8Linear:
        return FP8Linear(k, n, pow2_scale=self.pow2_scale, per_channel=self.per_channel, **options)

    def state(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        return {"weight": tensors["weight"], "weight_scale_inv": tensors[self.scale]}


@dataclass(frozen=True)
class Int4(Scheme):
    group_size: int
    shuffled: bool = False
    """Whether a group's columns may lie apart."""

    @abstractmethod
    def weight(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Int4Weight: ...

    def groups(self, k: int) -> int:
        return -(-k // columns_in_group(self.group_size, k))

    def empty(self, n: int, k: int, **options: Any) -> Int4Linear:
        return Int4Linear(k, n, group_size=self.group_size, **options)

    def state(self, tensors: Mapping[str, Tensor], n: int, k: int) -> dict[str, Tensor]:
        return Int4Linear.from_weight(self.weight(tensors, n, k)).state_dict()


@dataclass(frozen=True)
class GPTQ(Int4):
    name = "gptq"
    version: int = 1

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        _check_whole_words(self.name, in_features=k, out_features=n)
        return {
            "qweight": Stored((k // 8, n), _WORDS),
            "qzeros": Stored((self.groups(k), n // 8), _WORDS),
            "scales": Stored((self.groups(k), n), FLOATS),
            "g_idx": Stored((k,), INDICES, optional=not self.shuffled),
        }

    def weight(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Int4Weight:
        given: Any = tensors
        return Int4Weight.from_gptq(**given, version=self.version, group_size=self.group_size)


@dataclass(frozen=True)
class AWQ(Int4):
    name = "awq"

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        _check_whole_words(self.name, out_features=n)
        return {
            "qweight": Stored((k, n // 8), _WORDS),
            "qzeros": Stored((self.groups(k), n // 8), _WORDS),
            "scales": Stored((self.groups(k), n), FLOATS),
        }

    def weight(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Int4Weight:
        return Int4Weight.from_awq(**tensors, group_size=self.group_size)


@dataclass(frozen=True)
class PackQuantized(Int4):
    """GPTQ's second version transposed, with its last words padded."""

    name = "pack-quantized"
    symmetric: bool = True

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        zeros = {"weight_zero_point": Stored((-(-n // 8), self.groups(k)), _WORDS)}
        return {
            "weight_packed": Stored((n, -(-k // 8)), _WORDS),
            "weight_scale": Stored((n, self.groups(k)), FLOATS),
            "weight_shape": Stored((2,), INDICES, optional=True),
            "weight_g_idx": Stored((k,), INDICES, optional=not self.shuffled),
            **({} if self.symmetric else zeros),
        }

    def weight(self, tensors: Mapping[str, Tensor], n: int, k: int) -> Int4Weight:
        if "weight_shape" in tensors and (shape := tensors["weight_shape"].tolist()) != [n, k]:
            raise ValueError(f"weight_shape must hold {[n, k]}, got {shape}")
        values = nibbles(tensors["weight_packed"]).flatten(1)[:, :k]
        scales = tensors["weight_scale"].T
        if self.symmetric:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        else:
            zeros = nibbles(tensors["weight_zero_point"].T).flatten(1)[:, :n]
        g_idx = tensors.get("weight_g_idx")
        return Int4Weight._from_codes(values, scales, zeros, g_idx, self.group_size)


def _check_whole_words(scheme: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if size % 8:
            raise ValueError(f"{name} must be a multiple of 8 in {scheme}, got {size}")


def check_experts(scheme: Scheme) -> None:
    """Raises unless `moe` takes experts that are stored so."""
    if isinstance(scheme, Float8) and scheme.per_channel:
        raise ValueError(f"TileOPs has no experts in {scheme.name}")
    if isinstance(scheme, Int4) and scheme.shuffled:
        raise ValueError(f"TileOPs has no experts in {scheme.name} with shuffled groups")
