"""Allocate outputs and scratch in as little host time as PyTorch allows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tileops_core import torch_private


def allocator(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Each call looks the function up anew, since the conformance suite replaces it."""
    shape, stride = tuple(shape), tuple(stride)

    def anywhere() -> Tensor:
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)

    def on_the_only_gpu() -> Tensor:
        return torch_private.empty_on_current_gpu(shape, stride, dtype)

    def on_one_gpu_of_several() -> Tensor:
        if torch_private.current_gpu() == index:
            return torch_private.empty_on_current_gpu(shape, stride, dtype)
        return anywhere()

    if device.type != "cuda":
        return anywhere
    index = device.index
    return on_the_only_gpu if torch.cuda.device_count() == 1 else on_one_gpu_of_several
