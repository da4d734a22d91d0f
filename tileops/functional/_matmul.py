"""Matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS
from tileops_core.specs.matmul.conv2d import in_pairs
from tileops_core.specs.matmul.gemm_fp8 import as_scale

_GEMM = OPERATORS["gemm"]
_QUANTIZE_FP8 = OPERATORS["quantize_fp8"]
_GEMM_FP8 = OPERATORS["gemm_fp8"]
_GROUPED_GEMM = OPERATORS["grouped_gemm"]
_CONV2D = OPERATORS["conv2d"]


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    trans_a: bool = False,
    trans_b: bool = True,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(a @ b.mT + bias) + residual` by default, accumulated in float32. Differentiable.

    Args:
        a: `[..., M, K]`, or `[..., K, M]` with `trans_a`.
        b: `[N, K]`, or `[K, N]` without `trans_b`; it may also have `a`'s batch dimensions.
        bias: `[N]`.
        activation: `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`.
        out_dtype: the dtype of the `[..., M, N]` result; `residual`'s or else `a`'s by default.
        residual: of the result's shape and dtype.
    """
    return _GEMM((a, b, bias, residual), (trans_a, trans_b, activation, out_dtype))[0]


def quantize_fp8(
    x: Tensor, block: Sequence[int] = (1, 128), *, pow2_scale: bool = False
) -> tuple[Tensor, Tensor]:
    """The e4m3 codes of `x`, and a float32 scale, `max(amax, 1e-4) / 448`, for each block.

    Args:
        x: `[..., M, K]`. The codes have its shape.
        block: `(rows, columns)`, which need not divide `x`; the scales are
            `[..., ⌈M/rows⌉, ⌈K/columns⌉]`. For `gemm_fp8`, use `(1, 128)` on activations and
            `(128, 128)` on weights, or `(1, K)` on either.
        pow2_scale: round each scale up to a power of two, as DeepSeek-V3.1 and later do.
    """
    pair = tuple(block) if isinstance(block, list | tuple) else block
    codes, scales = _QUANTIZE_FP8((x,), (pair, pow2_scale))
    return codes, scales


def gemm_fp8(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | float,
    b_scale: Tensor | float,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(a * a_scale) @ (b * b_scale).T` for e4m3 codes, accumulated in float32 across blocks.

    Args:
        a: `[M, K]`.
        b: `[N, K]`.
        a_scale: float32, and a scalar, `[M, 1]` or `[M, ⌈K/128⌉]`. A Python number costs one more
            launch than a tensor.
        b_scale: float32, and a scalar, `[N, 1]` or `[⌈N/128⌉, ⌈K/128⌉]`.
        out_dtype: bfloat16, float16 or float32, for the `[M, N]` result.
    """
    scales = as_scale("a_scale", a_scale, a), as_scale("b_scale", b_scale, a)
    return _GEMM_FP8((a, b, *scales), (out_dtype,))[0]


def grouped_gemm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`a[start:end] @ b[e].T` for each group `e` of rows, as one `[T, N]` tensor. Differentiable.

    Args:
        a: `[T, K]`, with each group's rows together.
        b: `[E, N, K]`.
        offsets: `[E]`, the row at which each group ends. A group may be empty. Rows past the last
            give 0, whatever they hold.
    """
    return _GROUPED_GEMM((a, b, offsets), ())[0]


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
) -> Tensor:
    """PyTorch's `conv2d` with one group, giving a channels_last result. It has no backward pass.

    Args:
        x: `[B, C, H, W]` or `[C, H, W]`. Unless it is channels_last, each call copies it.
        weight: `[O, C, R, S]`, also best channels_last.
        bias: `[O]`.
        stride: an int, or a pair for height and width, as are `padding` and `dilation`.
        padding: may also be `"valid"`, or with a stride of 1, `"same"`.
    """
    (out,) = _CONV2D(*in_pairs(x, weight, bias, stride, padding, dilation))
    return out[0] if x.dim() == 3 else out


class GemmOp(_Op):
    """`tileops.functional.gemm` with its options bound."""

    def __init__(
        self,
        *,
        trans_a: bool = False,
        trans_b: bool = True,
        activation: str | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            gemm,
            trans_a=trans_a,
            trans_b=trans_b,
            activation=activation,
            out_dtype=out_dtype,
        )

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, *, residual: Tensor | None = None
    ) -> Any:
        return self._call(a=a, b=b, bias=bias, residual=residual)


class QuantizeFP8Op(_Op):
    """`tileops.functional.quantize_fp8` with its options bound."""

    def __init__(self, block: Sequence[int] = (1, 128), *, pow2_scale: bool = False) -> None:
        super().__init__(quantize_fp8, block=block, pow2_scale=pow2_scale)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class GemmFP8Op(_Op):
    """`tileops.functional.gemm_fp8` with its options bound."""

    def __init__(self, *, out_dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__(gemm_fp8, out_dtype=out_dtype)

    def __call__(
        self, a: Tensor, b: Tensor, a_scale: Tensor | float, b_scale: Tensor | float
    ) -> Any:
        a_scale, b_scale = as_scale("a_scale", a_scale, a), as_scale("b_scale", b_scale, a)
        return self._call(a=a, b=b, a_scale=a_scale, b_scale=b_scale)


class GroupedGemmOp(_Op):
    """`tileops.functional.grouped_gemm` as an object."""

    def __init__(self) -> None:
        super().__init__(grouped_gemm)

    def __call__(self, a: Tensor, b: Tensor, offsets: Tensor) -> Any:
        return self._call(a=a, b=b, offsets=offsets)


class Conv2dOp(_Op):
    """`tileops.functional.conv2d` with its options bound."""

    def __init__(
        self,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
    ) -> None:
        super().__init__(conv2d, stride=stride, padding=padding, dilation=dilation)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return self._call(x=x, weight=weight, bias=bias)
