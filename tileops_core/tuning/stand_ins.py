"""Tensors that a candidate may spoil."""

import torch
from torch import Tensor

from tileops_core.plugin import TensorMeta


def filled(meta: TensorMeta, device: torch.device, byte: int) -> Tensor:
    """A tensor of that layout and alignment. A `byte` of 255 makes floats NaN and integers -1."""
    offset = 0 if meta.aligned else 1
    last = sum((size - 1) * step for size, step in zip(meta.shape, meta.stride, strict=True))
    nbytes = (offset + max(last, 0) + 1) * meta.dtype.itemsize
    memory = torch.full((nbytes,), byte, dtype=torch.uint8, device=device)
    return memory.view(meta.dtype).as_strided(meta.shape, meta.stride, offset)


def holding(values: Tensor, meta: TensorMeta, device: torch.device) -> Tensor:
    """A copy of `values` in that layout, even one that repeats them with a stride of 0."""
    tensor = filled(meta, device, 0)
    distinct = tuple(slice(None if step else 1) for step in meta.stride)
    tensor[distinct].copy_(values[distinct])
    return tensor
