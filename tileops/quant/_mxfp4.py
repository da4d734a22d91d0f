"""Weights in the Open Compute Project's MXFP4 format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tileops.quant._int4 import check_tensors
from tileops_core.checks import FLOATS, check_dtype, check_shape

__all__ = ["MXFP4Weight"]

_GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False, repr=False)
class MXFP4Weight:
    """Matrices `[..., N, K]` of e2m1 codes, with a power of two for each 32 columns.

    It reads a checkpoint such as gpt-oss's. No operator takes one, so multiply by `dequantize()`.
    """

    _blocks: Tensor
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
        if blocks.dim() < 3 or blocks.shape[-1] != _GROUP // 2:
            raise ValueError(f"blocks must be [..., N, K / 32, 16], got shape {list(blocks.shape)}")
        check_shape("scales", scales, blocks.shape[:-1], "one for each 16 bytes of blocks")
        return cls(blocks, scales.view(torch.float8_e8m0fnu))

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The `[..., N, K]` matrices. Bfloat16 holds exactly each value that float32 holds."""
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {FLOATS}, got {dtype!r}")
        wide = torch.float64 if dtype is torch.float64 else torch.bfloat16
        magnitudes = torch.tensor(_MAGNITUDES, dtype=wide, device=self.device)
        values = torch.cat([magnitudes, -magnitudes])
        pairs = torch.cartesian_prod(values, values).flip(1)  # What each of the 256 bytes holds.
        groups = pairs[self._blocks.int()].flatten(-2)
        return groups.mul_(self._scales.to(wide)[..., None]).flatten(-2).to(dtype)

    def to(self, device: torch.device | str | int) -> "MXFP4Weight":
        """The same weight on that device."""
        if isinstance(device, torch.dtype):
            raise TypeError(f"to() needs a device, got {device}; dequantize() takes a dtype")
        return MXFP4Weight(self._blocks.to(device), self._scales.to(device))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._scales.shape[:-1], _GROUP * self._scales.shape[-1]))

    @property
    def device(self) -> torch.device:
        return self._blocks.device

    def __repr__(self) -> str:
        return f"MXFP4Weight(shape={list(self.shape)}, device='{self.device}')"
