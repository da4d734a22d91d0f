"""A module's tensors in a checkpoint, and the layer that they go into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tileops._checkpoints.schemes import Scheme, Stored
from tileops.integrations.transformers._shards import Slices, dtype_of


@dataclass
class Matrix:
    """One module of the checkpoint."""

    prefix: str
    slices: Slices
    scheme: Scheme

    def check(self, n: int, k: int, bias: Stored | None = None) -> None:
        try:
            wanted = self.scheme.stored(n, k) | ({"bias": bias} if bias else {})
        except ValueError as error:
            raise ValueError(f"{self.prefix}: {error}") from None
        check_stored(self.prefix, self.slices, wanted, self.scheme.name, f"a weight of {[n, k]}")

    def drop_bias_of_zeros(self) -> None:
        """AutoGPTQ gives every layer a bias, of zeros if it had none."""
        if "bias" in self.slices and not self.slices["bias"][...].any():
            self.slices = {name: each for name, each in self.slices.items() if name != "bias"}

    def read(self, n: int, k: int, device: torch.device) -> dict[str, Tensor]:
        tensors = {name: each[...].to(device) for name, each in self.slices.items()}
        bias = {"bias": tensors.pop("bias")} if "bias" in tensors else {}
        try:
            return self.scheme.state(tensors, n, k) | bias
        except ValueError as error:
            raise ValueError(f"{self.prefix}: {error}") from None


@dataclass
class Replacement:
    """A module on the meta device. Once it has memory, each of `fills` reads one matrix into it."""

    module: nn.Module
    fills: list[Callable[[], None]] = field(default_factory=list)


def check_stored(
    prefix: str, slices: Slices, wanted: Mapping[str, Stored], scheme: str, purpose: str
) -> None:
    for name, (shape, dtypes, optional) in wanted.items():
        key, stored = f"{prefix}.{name}", slices.get(name)
        if stored is None and not optional:
            raise ValueError(f"the checkpoint lacks {key}, which {scheme} needs")
        if stored is not None and dtype_of(stored) not in dtypes:
            known = " or ".join(map(str, dtypes))
            raise ValueError(f"{key} must have dtype {known}, got {dtype_of(stored)}")
        if stored is not None and tuple(stored.get_shape()) != shape:
            raise ValueError(
                f"{key} must have shape {list(shape)} for {purpose}, got {stored.get_shape()}"
            )
    for name in sorted(slices.keys() - wanted.keys()):
        raise ValueError(f"{prefix}.{name} is no part of {scheme}")
