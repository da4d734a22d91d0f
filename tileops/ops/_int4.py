"""The product with 4-bit weights."""

from typing import Any

from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op
from tileops.quant._int4 import Int4Weight

__all__ = ["GemmInt4Op"]


class GemmInt4Op(_Op):
    """`tileops.functional.gemm_int4`."""

    def __init__(self) -> None:
        super().__init__(functional.gemm_int4)

    def __call__(self, a: Tensor, weight: Int4Weight, bias: Tensor | None = None) -> Any:
        return self._call(a=a, weight=weight, bias=bias)
