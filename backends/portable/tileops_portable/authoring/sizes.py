"""Constants and arithmetic that kernels and programs share."""

import torch

LOG2_E = 1.4426950408889634
VECTOR_BYTES = 16
# Indices along one dimension are int32, with room to round up to a tile; offsets are int64.
MAX_EXTENT = 2**31 - 2**20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
