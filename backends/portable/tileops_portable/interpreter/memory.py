"""Buffers as NumPy arrays, with TileLang's rule for tensors: out of bounds, a read gives 0 and
a write is dropped."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tileops_portable.interpreter.lanes import ALL, Array, unsupported

_EXTRA_DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}
_NUMPY_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


def numpy_dtype(dtype: object) -> np.dtype[Any]:
    name = str(dtype)
    if name not in _EXTRA_DTYPES and not _NUMPY_DTYPES.fullmatch(name):
        raise unsupported(f"the dtype {name}")
    return np.dtype(_EXTRA_DTYPES.get(name, name))


def convert(value: Array, dtype: np.dtype[Any]) -> Array:
    if type(value) is dtype.type:
        return value
    if dtype.type is ml_dtypes.float8_e4m3fn:  # A GPU saturates, where NumPy would give NaN.
        value = np.clip(np.asarray(value, np.float32), -448, 448)
    return np.asarray(value).astype(dtype, copy=False)[()]


def share_with_numpy(tensor: torch.Tensor) -> Array:
    # Through an alias: `numpy()` bars a storage from being resized, which is how FSDP frees it.
    tensor = torch.from_dlpack(tensor.detach())
    if extra := _EXTRA_DTYPES.get(str(tensor.dtype).removeprefix("torch.")):
        return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(extra)
    return tensor.numpy()


def uninitialised(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """On-chip memory, filled so that a read before a write spoils the result."""
    return np.full(shape, _poison(dtype)) if shape else _poison(dtype)


@cache
def _poison(dtype: np.dtype[Any]) -> Array:
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min or np.iinfo(dtype).max)
    return np.array(np.nan).astype(dtype)[()]


def _inside(shape: Sequence[int], indices: Sequence[Array]) -> Array:
    inside: Array = ALL
    for index, size in zip(indices, shape, strict=True):
        inside = inside & (index >= 0) & (index < size)
    return inside


def check_inside(shape: Sequence[int], indices: Sequence[Array], active: Array) -> None:
    """Nothing guards on-chip memory, so a GPU would read or write some other buffer."""
    outside, *spread = np.broadcast_arrays(active & ~_inside(shape, indices), *indices)
    if outside.any():
        place = [int(index[outside][0]) for index in spread]
        raise IndexError(f"{place} is outside an on-chip buffer of shape {list(shape)}")


def gather(array: Array, indices: Sequence[Array]) -> Array:
    inside = _inside(array.shape, indices)
    if inside.all():
        return array[tuple(indices)]
    clipped = (np.clip(i, 0, size - 1) for i, size in zip(indices, array.shape, strict=True))
    return np.where(inside, array[tuple(clipped)], array.dtype.type(0))


def scatter(
    array: Array,
    indices: Sequence[Array],
    values: Array,
    active: Array,
    combine: np.ufunc | None,
) -> None:
    """Write each active lane's value, or combine it atomically with what is there."""
    inside = _inside(array.shape, indices)
    chosen, values, *spread = np.broadcast_arrays(active & inside, values, *indices)
    places, values = tuple(index[chosen] for index in spread), values[chosen].astype(array.dtype)
    if combine:
        combine.at(array, places, values)
        return
    array[places] = values
    lanes_share_places = inside.size < chosen.size
    if lanes_share_places and array[places].tobytes() != values.tobytes():
        raise RuntimeError(
            "threads write different values to one place; use a reduction or T.atomic_add"
        )


class Region:
    """A box of a buffer, which may reach outside it."""

    def __init__(self, array: Array, corner: Sequence[int], shape: Sequence[int]) -> None:
        self.shape, self.dtype = tuple(shape), array.dtype
        in_array, in_box = [], []
        for start, extent, size in zip(corner, shape, array.shape, strict=True):
            low = max(start, 0)
            high = max(min(start + extent, size), low)
            in_array.append(slice(low, high))
            in_box.append(slice(low - start, high - start))
        self._part = array[tuple(in_array)]
        self._in_box = tuple(in_box)

    def read(self) -> Array:
        if self._part.shape == self.shape:
            return self._part.copy()
        box = np.zeros(self.shape, self._part.dtype)
        box[self._in_box] = self._part
        return box

    def write(self, values: Array) -> None:
        self._part[...] = values.reshape(self.shape)[self._in_box] if np.ndim(values) else values
