"""Bring tensors to the forms that programs read: in place if possible, and else as copies."""

from typing import Any

import torch
from torch import Tensor

from tileops.backend import Call, Kernel
from tileops_ascend._target import Target

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
LOWEST = torch.finfo(torch.float32).min
# A copy's pitch has 16 bits on the way to L1. To UB it is counted in bytes, in 31 bits.
L1_PITCH, UB_PITCH = 2**16 - 1, 2**29 - 1


class AscendKernel(Kernel):
    deterministic = True
    dtypes: tuple[torch.dtype, ...] = HALVES
    """Those of the first argument."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def decline(self, call: Call) -> str | None:
        dtype = call.tensors[self.arguments[0]].dtype
        if dtype not in self.dtypes:
            return f"it takes {' or '.join(map(dtype_name, self.dtypes))}, not {dtype_name(dtype)}"
        return None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pitch_of(tensor: Tensor, axis: int = -2) -> int:
    """The stride of a dimension of size 1 may be anything, but a copy's rows must not overlap."""
    return tensor.stride(axis) if tensor.shape[axis] > 1 else tensor.shape[-1]


def in_rows(tensor: Tensor, axis: int = -2, longest: int = UB_PITCH) -> Tensor:
    """With contiguous rows, which a copy can step through along `axis`."""
    width = tensor.shape[-1]
    if (width == 1 or tensor.stride(-1) == 1) and width <= pitch_of(tensor, axis) <= longest:
        return tensor
    return tensor.detach().contiguous()


def matrix(name: str, tensor: Tensor, axis: int = -2) -> dict[str, Any]:
    """The arguments of `Program.matrix`."""
    return {name: tensor, f"{name}_pitch": pitch_of(tensor, axis)}


def as_matrix(name: str, tensor: Tensor, width: int) -> dict[str, Any]:
    return matrix(name, in_rows(tensor.detach().reshape(-1, width)))


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().contiguous()


def indices(name: str, tensor: Tensor | None) -> dict[str, Any]:
    """The arguments of `Program.indices`."""
    tensor = dense(tensor)
    bits = 0 if tensor is None else 8 * tensor.element_size()
    return {f"{name}_32": tensor, f"{name}_64": tensor, f"{name}_bits": bits}
