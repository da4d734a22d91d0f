"""The default tables of rotary embedding."""

import torch
from torch import Tensor

from tileops_core.checks import check_number

Rotary = tuple[Tensor, Tensor]


def check_theta(theta: float) -> None:
    check_number("rope_theta", theta)
    if theta <= 0:
        raise ValueError(f"rope_theta must be above 0, got {theta}")


def check_rotary(rotary: object) -> None:
    tables = rotary if isinstance(rotary, tuple | list | Tensor) else ()
    if len(tables) != 2 or not all(isinstance(table, Tensor) for table in tables):
        raise TypeError(f"rotary must be a pair of tensors (cos, sin), got {type(rotary).__name__}")


def rotary_tables(positions: Tensor, dim: int, theta: float, dtype: torch.dtype) -> Rotary:
    # Not a buffer, which `.to(torch.bfloat16)` would round.
    wide = torch.promote_types(dtype, torch.float32)
    channels = torch.arange(0, dim, 2, dtype=wide, device=positions.device)
    angles = positions[..., None] / torch.pow(theta, channels / dim)
    return angles.cos(), angles.sin()
