"""The product with 2:4 sparse weights."""

from typing import Any

from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op
from tileops.quant._sparse24 import Sparse24Weight

__all__ = ["GemmSparse24Op"]


class GemmSparse24Op(_Op):
    """`tileops.functional.gemm_sparse24`. Its roofline counts the dense product's operations."""

    def __init__(self) -> None:
        super().__init__(functional.gemm_sparse24)

    def __call__(self, a: Tensor, weight: Sparse24Weight, bias: Tensor | None = None) -> Any:
        return self._call(a=a, weight=weight, bias=bias)
