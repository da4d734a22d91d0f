"""Matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op
from tileops_core.specs.matmul.gemm_fp8 import as_scale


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
            functional.gemm,
            trans_a=trans_a,
            trans_b=trans_b,
            activation=activation,
            out_dtype=out_dtype,
        )

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
        return self._call(a=a, b=b, bias=bias)


class QuantizeFP8Op(_Op):
    """`tileops.functional.quantize_fp8` with its options bound."""

    def __init__(self, block: Sequence[int] = (1, 128), *, pow2_scale: bool = False) -> None:
        super().__init__(functional.quantize_fp8, block=block, pow2_scale=pow2_scale)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class GemmFP8Op(_Op):
    """`tileops.functional.gemm_fp8` with its options bound."""

    def __init__(self, *, out_dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__(functional.gemm_fp8, out_dtype=out_dtype)

    def __call__(
        self, a: Tensor, b: Tensor, a_scale: Tensor | float, b_scale: Tensor | float
    ) -> Any:
        a_scale, b_scale = as_scale("a_scale", a_scale, a), as_scale("b_scale", b_scale, a)
        return self._call(a=a, b=b, a_scale=a_scale, b_scale=b_scale)


class GroupedGemmOp(_Op):
    """`tileops.functional.grouped_gemm` as an object."""

    def __init__(self) -> None:
        super().__init__(functional.grouped_gemm)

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
        super().__init__(functional.conv2d, stride=stride, padding=padding, dilation=dilation)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return self._call(x=x, weight=weight, bias=bias)
