"""Buffers as NumPy arrays, with TileLang's rule for tensors: out of bounds, a read gives 0 and
a write is dropped."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np
import torch

Array = Any


def numpy_dtype(dtype: object) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if str(dtype) == "bfloat16" else str(dtype))


def share_with_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def uninitialised(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """On-chip memory, filled so that a read before a write spoils the result."""
    return np.full(shape, np.iinfo(dtype).min if dtype.kind in "iu" else np.nan, dtype)


def _inside(array: Array, indices: Sequence[Array]) -> Array:
    inside: Array = np.True_
    for index, size in zip(indices, array.shape, strict=True):
        inside = inside & (index >= 0) & (index < size)
    return inside


def gather(array: Array, indices: Sequence[Array]) -> Array:
    inside = _inside(array, indices)
    if inside.all():
        return array[tuple(indices)]
    clipped = (np.clip(i, 0, size - 1) for i, size in zip(indices, array.shape, strict=True))
    return np.where(inside, array[tuple(clipped)], array.dtype.type(0))


def scatter(array: Array, indices: Sequence[Array], values: Array, guards: Sequence[Array]) -> None:
    allowed = reduce(np.logical_and, guards, _inside(array, indices))
    inside, values, *spread = np.broadcast_arrays(allowed, values, *indices)
    array[tuple(index[inside] for index in spread)] = values[inside]


class Region:
    """A box of a buffer, which may reach outside it."""

    def __init__(self, array: Array, corner: Sequence[int], shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        in_array, in_box = [], []
        for start, extent, size in zip(corner, shape, array.shape, strict=True):
            low = max(start, 0)
            high = max(min(start + extent, size), low)
            in_array.append(slice(low, high))
            in_box.append(slice(low - start, high - start))
        self._part = array[tuple(in_array)]
        self._in_box = tuple(in_box)

    def read(self) -> Array:
        box = np.zeros(self.shape, self._part.dtype)
        box[self._in_box] = self._part
        return box

    def write(self, values: Array) -> None:
        self._part[...] = values.reshape(self.shape)[self._in_box] if np.ndim(values) else values
