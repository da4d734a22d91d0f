"""Quantise to FP8, with a scale for each block."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tileops_core.checks import FLOATS, FP8, check_dtype, check_flag, check_pair
from tileops_core.spec import Options, Output, Spec, Tensors


class QuantizeFP8(Spec):
    """Each block of the last two dimensions has `scale = max(amax, 1e-4) / 448`, and each element
    `code = x / scale`. `pow2_scale` first rounds the scale up to a power of two.

    Both divisions are correctly rounded in float32, and codes round to even, so all backends give
    the same bytes. Blocks at the far edges may be smaller. A NaN spoils its whole block.
    """

    name = "quantize_fp8"
    outputs = ("codes", "scales")

    def infer(
        self, x: Tensor, block: tuple[int, int] = (1, 128), pow2_scale: bool = False
    ) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        if x.dim() < 2:
            raise ValueError(f"x must have at least 2 dimensions, got shape {list(x.shape)}")
        check_pair("block", block, 1)
        check_flag("pow2_scale", pow2_scale)
        return Output(x.shape, FP8), Output((*x.shape[:-2], *_blocks(x, block)), torch.float32)

    def split(self, arguments: Mapping[str, Any]) -> tuple[Tensors, Options]:
        tensors, (block, pow2_scale) = super().split(arguments)
        return tensors, (tuple(block) if isinstance(block, list) else block, pow2_scale)

    def reference(self, x: Tensor, block: tuple[int, int], pow2_scale: bool) -> tuple[Tensor, ...]:
        *batch, rows, columns = x.shape
        down, across = _blocks(x, block)
        height, width = min(block[0], max(rows, 1)), min(block[1], max(columns, 1))
        edges = (0, across * width - columns, 0, down * height - rows)
        tiles = functional.pad(x.detach().float(), edges).reshape(
            *batch, down, height, across, width
        )
        # By a tensor: on a GPU, PyTorch multiplies by a Python divisor's rounded reciprocal.
        scales = tiles.abs().amax((-3, -1)).clamp_min(1e-4) / tiles.new_full((), 448)
        if pow2_scale:
            mantissas = scales.frexp().mantissa  # From 0.5, for a power of two, to below 1.
            scales = (scales / mantissas).where((mantissas > 0.5) & scales.isfinite(), scales)
        codes = (tiles / scales[..., None, :, None]).flatten(-4, -3).flatten(-2)
        return codes[..., :rows, :columns].to(FP8), scales

    def flops(self, x: Tensor, **_: Any) -> int:
        return 2 * x.numel()


def _blocks(x: Tensor, block: tuple[int, int]) -> list[int]:
    return [(size + step - 1) // step for size, step in zip(x.shape[-2:], block, strict=True)]
