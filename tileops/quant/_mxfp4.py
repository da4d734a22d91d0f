"""Weights in the Open Compute Project's MXFP4 format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tileops.quant._int4 import check_tensors
from tileops_core.checks import FLOATS, check_dtype, check_shape
from tileops_core.specs.experts import mxfp4

__all__ = ["MXFP4Weight"]


@dataclass(frozen=True, eq=False, repr=False)
class MXFP4Weight:
    """Matrices `[..., N, K]` of e2m1 codes, with a power of two for each 32 columns.

    `moe` takes two of them, of `[E, N, K]`, as its experts.
    """

    _codes: Tensor
    _scales: Tensor

    @classmethod
    def from_checkpoint(cls, blocks: Tensor, scales: Tensor) -> "MXFP4Weight":
        """Use a checkpoint's tensors, without copying them.

        Args:
            blocks: uint8 `[..., N, K / 32, 16]`. A byte is two codes, the low nibble first.
            scales: uint8 `[..., N, K / 32]`. A byte `b` is `2 ** (b - 127)`, and 255 is NaN.
        """
        check_tensors(blocks=blocks, scales=scales)
        check_dtype("blocks", blocks, [torch.uint8])
        check_dtype("scales", scales, [torch.uint8, torch.float8_e8m0fnu])
        if blocks.dim() < 3 or blocks.shape[-1] != mxfp4.GROUP // 2:
            raise ValueError(f"blocks must be [..., N, K / 32, 16], got shape {list(blocks.shape)}")
        check_shape("scales", scales, blocks.shape[:-1], "one for each 16 bytes of blocks")
        exponents = scales if scales.dtype == torch.uint8 else scales.view(torch.uint8)
        return cls(blocks.flatten(-2), exponents)

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The `[..., N, K]` matrices. Bfloat16 holds exactly each value that float32 holds."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {FLOATS}, got {dtype!r}")
        return mxfp4.dequantize(self._codes, self._scales, dtype)

    def to(self, device: torch.device | str | int) -> "MXFP4Weight":
        """The same weight on that device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"to() needs a device, got {device}; dequantize() takes a dtype")
        return MXFP4Weight(self._codes.to(device), self._scales.to(device))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._scales.shape[:-1], mxfp4.GROUP * self._scales.shape[-1]))

    @property
    def device(self) -> torch.device:
        return self._codes.device

    def __repr__(self) -> str:
        return f"MXFP4Weight(shape={list(self.shape)}, device='{self.device}')"
