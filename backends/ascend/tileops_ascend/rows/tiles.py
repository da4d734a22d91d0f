"""What the kernels on the vector cores share."""

import math
from typing import Any, ClassVar

import torch

from tileops.backend import View, programs_in
from tileops_ascend.operands import FLOATS, AscendKernel, dtype_name

program = programs_in("tileops_ascend.rows.programs")


class VectorKernel(AscendKernel):
    dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOATS


def tiles(dtype: torch.dtype, width: int) -> dict[str, Any]:
    """Of 8192 values, five of which fill UB. A reduction needs at least 8 rows."""
    tile_width = 128 if width <= 256 else 1024
    return {"dtype": dtype_name(dtype), "tile_rows": 8192 // tile_width, "tile_width": tile_width}


def small_tiles(dtype: torch.dtype) -> dict[str, Any]:
    """For a program that holds more of them. A value for each of 16 rows fills a 32-byte block."""
    return {"dtype": dtype_name(dtype), "tile_rows": 16, "tile_width": 256}


def sizes(rows: View) -> dict[str, int]:
    width = (rows.shape or (1,))[-1]
    return {"count": math.prod(rows.shape) // width, "width": width}
