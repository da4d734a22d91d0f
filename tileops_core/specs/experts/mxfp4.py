"""The Open Compute Project's MXFP4: e2m1 codes, with a power of two for each 32 columns.

`codes` is uint8 `[..., K / 2]`, two to a byte and the low nibble first. `scales` is uint8
`[..., K / 32]`: a byte `b` is `2 ** (b - 127)`, and 255 is NaN.
"""

from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, check_axes, check_dtype, check_shape
from tileops_core.spec import Output, Spec

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def check_scales(name: str, scales: Tensor, codes: Tensor) -> None:
    *rows, size = codes.shape
    if 2 * size % GROUP:
        raise ValueError(f"an MXFP4 row must have a multiple of {GROUP} codes, got {2 * size}")
    check_dtype(name, scales, [torch.uint8])
    check_shape(name, scales, (*rows, 2 * size // GROUP), f"one for each {GROUP} codes")


def dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Bfloat16 holds exactly each value that float32 holds."""
    wide = torch.float64 if dtype is torch.float64 else torch.bfloat16
    magnitudes = torch.tensor(_MAGNITUDES, dtype=wide, device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])
    pairs = torch.cartesian_prod(values, values).flip(1)  # What each of the 256 bytes holds.
    groups = pairs[codes.int()].reshape(*scales.shape, GROUP)
    factors = scales.view(torch.float8_e8m0fnu).to(wide)
    return groups.mul_(factors[..., None]).flatten(-2).to(dtype)


class DequantizeMXFP4(Spec):
    """A stack of matrices as dense ones, for a backward pass."""

    name = "dequantize_mxfp4"

    def infer(self, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> tuple[Output, ...]:
        check_dtype("codes", codes, [torch.uint8])
        check_axes("codes", codes, ("expert", "N", "K / 2"))
        check_scales("scales", scales, codes)
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {FLOATS}, got {dtype!r}")
        return (Output((*codes.shape[:2], 2 * codes.shape[2]), dtype),)

    def reference(self, **arguments: Any) -> tuple[Tensor, ...]:
        return (dequantize(**arguments),)

    def flops(self, codes: Tensor, **_: Any) -> int:
        return 2 * codes.numel()
