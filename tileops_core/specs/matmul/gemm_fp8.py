"""The product of two FP8 matrices with their scales."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FP8, check_axes, check_dtype, check_shape
from tileops_core.spec import Options, Output, Spec, Tensors

_BLOCK = 128
_HALVES = (torch.bfloat16, torch.float16)
_OUT_DTYPES = (*_HALVES, torch.float32)


class GemmFP8(Spec):
    """`(a * a_scale) @ (b * b_scale).T`, each scale repeated over the codes that it covers.

    Each operand has one scale, one for each row, or DeepSeek's blocks: 1 by 128 of `a`, and
    128 by 128 of `b`. A shape that fits two of these forms means the same in both.
    """

    name = "gemm_fp8"

    def infer(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Tensor,
        b_scale: Tensor,
        out_dtype: torch.dtype = torch.bfloat16,
    ) -> tuple[Output, ...]:
        for name, codes, rows in (("a", a, "M"), ("b", b, "N")):
            check_dtype(name, codes, (FP8,))
            check_axes(name, codes, (rows, "K"))
        check_shape("b", b, (b.shape[0], a.shape[1]), "a's K")
        _check_scale("a", a_scale, a, 1)
        _check_scale("b", b_scale, b, _BLOCK)
        if out_dtype not in _OUT_DTYPES:
            raise TypeError(f"out_dtype must be one of {_OUT_DTYPES}, got {out_dtype!r}")
        return (Output((a.shape[0], b.shape[0]), out_dtype),)

    def split(self, arguments: Mapping[str, Any]) -> tuple[Tensors, Options]:
        scales = {n: as_scale(n, arguments[n], arguments["a"]) for n in ("a_scale", "b_scale")}
        return super().split({**arguments, **scales})

    def reference(
        self, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, out_dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        # Plain PyTorch has no FP8 product, so it would dequantise to 16 bits.
        half = out_dtype if out_dtype in _HALVES else torch.bfloat16
        dtype = half if a.dtype == FP8 else a.dtype
        return (_dequantized(a, a_scale).to(dtype) @ _dequantized(b, b_scale).to(dtype).T,)

    def flops(self, a: Tensor, b: Tensor, **_: Any) -> int:
        return 2 * a.numel() * b.shape[0]


def as_scale(name: str, scale: Tensor | float, codes: Tensor) -> Any:
    """A Python number as a tensor beside the codes. Anything else is left for `infer` to judge."""
    if not isinstance(scale, int | float) or not isinstance(codes, Tensor):
        return scale
    if not 0 < scale < torch.inf:
        raise ValueError(f"{name} must be positive and finite, got {scale}")
    return torch.full((), scale, dtype=torch.float32, device=codes.device)


def _check_scale(name: str, scale: Tensor, codes: Tensor, block_rows: int) -> None:
    check_dtype(f"{name}_scale", scale, (torch.float32,))
    rows, depth = codes.shape
    blocks = ((rows + block_rows - 1) // block_rows, (depth + _BLOCK - 1) // _BLOCK)
    shape = tuple(scale.shape)
    if shape != blocks and shape != (rows, 1) and scale.numel() != 1:
        raise ValueError(
            f"{name}_scale must have one element, or shape {[rows, 1]} (one for each row) or "
            f"{list(blocks)} (one for each block of {block_rows} by {_BLOCK}) for {name} of shape "
            f"{[rows, depth]}, got {list(shape)}"
        )


def _dequantized(codes: Tensor, scale: Tensor) -> Tensor:
    if scale.numel() == 1:
        scale = scale.reshape(1, 1)
    for axis, size in enumerate(codes.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat_interleave(_BLOCK, axis).narrow(axis, 0, size)
    return codes.to(scale.dtype) * scale
