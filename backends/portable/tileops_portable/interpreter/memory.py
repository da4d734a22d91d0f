"""Buffers as NumPy arrays, with TileLang's rule for tensors: out of bounds, a read gives 0 and
a write is dropped."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np
import torch

Array = Any

_EXTRA_DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}


def numpy_dtype(dtype: object) -> np.dtype[Any]:
    return np.dtype(_EXTRA_DTYPES.get(str(dtype), str(dtype)))


def convert(value: Array, dtype: np.dtype[Any]) -> Array:
    if dtype == ml_dtypes.float8_e4m3fn:  # A GPU saturates, where NumPy would give NaN.
        value = np.clip(np.asarray(value, np.float32), -448, 448)
    return np.asarray(value).astype(dtype)[()]


def share_with_numpy(tensor: torch.Tensor) -> Array:
    # Through an alias: `numpy()` bars a storage from being resized, which is how FSDP frees it.
    tensor = torch.from_dlpack(tensor.detach())
    if extra := _EXTRA_DTYPES.get(str(tensor.dtype).removeprefix("torch.")):
        return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(extra)
    return tensor.numpy()


def uninitialised(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """On-chip memory, filled so that a read before a write spoils the result."""
    if dtype.kind in "iu":
        return np.full(shape, np.iinfo(dtype).min or np.iinfo(dtype).max, dtype)
    return np.full(shape, np.nan, dtype)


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


def scatter(
    array: Array, indices: Sequence[Array], values: Array, guards: Sequence[Array], add: bool
) -> None:
    allowed = reduce(np.logical_and, guards, _inside(array, indices))
    inside, values, *spread = np.broadcast_arrays(allowed, values, *indices)
    places = tuple(index[inside] for index in spread)
    if add:
        np.add.at(array, places, values[inside].astype(array.dtype))
    else:
        array[places] = values[inside]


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
