"""Argument checks that specs share. Each message says what came and what is needed."""

import math
from collections.abc import Collection
from numbers import Real

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8 = torch.float8_e4m3fn
INDICES = (torch.int32, torch.int64)


def check_dtype(name: str, tensor: Tensor, allowed: Collection[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        needed = " or ".join(str(dtype) for dtype in dict.fromkeys(allowed))
        raise TypeError(f"{name} must have dtype {needed}, got {tensor.dtype}")


def check_same_dtype(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.dtype != other.dtype:
        raise TypeError(f"{name} must have {other_name}'s dtype, {other.dtype}, got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)} ({meaning}), got {list(tensor.shape)}"
        )


def check_axes(name: str, tensor: Tensor, axes: tuple[str, ...]) -> None:
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], got shape {list(tensor.shape)}")


def check_dim(dim: object, name: str, tensor: Tensor) -> None:
    dims = max(tensor.dim(), 1)  # PyTorch lets a scalar stand for a vector.
    if not isinstance(dim, int | torch.SymInt):
        raise TypeError(f"dim must be a Python int, got {type(dim).__name__}")
    if dim < -dims or dim >= dims:
        raise ValueError(
            f"dim must be within {-dims}..{dims - 1} for {name} of shape "
            f"{list(tensor.shape)}, got {dim}"
        )


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_number(name: str, value: object) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")


def check_count(name: str, value: object, least: int = 0) -> None:
    if isinstance(value, torch.SymInt):  # Its value may be unknown while a graph is traced.
        return
    if not isinstance(value, int):
        raise TypeError(f"{name} must be a Python int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_pair(name: str, value: object, least: int) -> None:
    if not isinstance(value, tuple) or len(value) != 2:
        raise TypeError(f"{name} must be a pair of Python ints, got {value!r}")
    for count in value:
        check_count(name, count, least)
