"""Bring any tensor to the form that a tile program reads: in place if possible, else a copy.

The decision is made once from a call's metadata, so a launch pays only for what it needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.backend import Launcher, TensorMeta
from tileops_portable.target import round_up

Adapter = Callable[[Tensor], Tensor] | None
"""None leaves the tensor as it is."""


def scratch(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, _contiguous_strides(shape), dtype=dtype, device=device)


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def view_strides(meta: TensorMeta, shape: Sequence[int], align: int) -> tuple[int, ...] | None:
    """Strides that show the tensor as `shape` in place, with unit-stride rows that start on
    multiples of `align` elements; None if there are none."""
    if not meta.aligned or shape[-1] % align:
        return None
    if tuple(shape) == meta.shape:
        strides = list(meta.stride)
    else:
        try:
            strides = [
                *torch.empty_strided(meta.shape, meta.stride, device="meta").view(shape).stride()
            ]
        except RuntimeError:
            return None
    # A dimension of size 1 may carry any stride, but the hardware still checks it.
    if shape[-1] == 1:
        strides[-1] = 1
    for axis in range(len(shape) - 1):
        if shape[axis] == 1 and (strides[axis] == 0 or strides[axis] % align):
            strides[axis] = shape[-1]
    # TMA refuses a stride of 0, so an expanded tensor is copied.
    in_place = strides[-1] == 1 and all(s > 0 and s % align == 0 for s in strides[:-1])
    return tuple(strides) if in_place else None


def reader(meta: TensorMeta | None, shape: Sequence[int] | None = None, align: int = 1) -> Adapter:
    """Show an input as `shape`. A copy pads its rows with zeros to a multiple of `align`."""
    if meta is None:
        return None
    sizes = meta.shape if shape is None else tuple(shape)
    strides = view_strides(meta, sizes, align)
    if strides is not None:
        unchanged = (sizes, strides) == (meta.shape, meta.stride)
        return None if unchanged else lambda tensor: tensor.as_strided(sizes, strides)
    width = sizes[-1]
    padded = (*sizes[:-1], round_up(width, align))

    def copy(tensor: Tensor) -> Tensor:
        result = scratch(padded, tensor.dtype, tensor.device)
        if padded[-1] > width:
            result[..., width:].zero_()
        result[..., :width].view(tensor.shape).copy_(tensor.detach())
        return result

    return copy


def adapted(program: Launcher, adapters: Sequence[Adapter], *constants: Any) -> Launcher:
    """Call the program on each tensor through its adapter, and then on the constants."""
    needed = [(index, adapter) for index, adapter in enumerate(adapters) if adapter]
    if not needed:
        return (lambda *tensors: program(*tensors, *constants)) if constants else program

    def launch(*tensors: Tensor) -> None:
        arguments = list(tensors)
        for index, adapter in needed:
            arguments[index] = adapter(arguments[index])
        program(*arguments, *constants)

    return launch


def omit(tensor: Tensor) -> Any:
    """The adapter for an empty output, which the program does not declare."""
    return None


def with_scratch(
    program: Launcher,
    after: int,
    shape: Sequence[int] | None,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Launcher:
    """Insert a fresh tensor, or None if there is no shape, after that many arguments."""
    if shape is None:
        return lambda *arguments: program(*arguments[:after], None, *arguments[after:])
    strides = _contiguous_strides(shape)

    def launch(*arguments: Any) -> None:
        fresh = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        program(*arguments[:after], fresh, *arguments[after:])

    return launch
