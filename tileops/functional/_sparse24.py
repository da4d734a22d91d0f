"""The product with 2:4 sparse weights."""

from typing import Any

from torch import Tensor

from tileops.functional._op import _Op
from tileops.quant._sparse24 import Sparse24Weight
from tileops_core.dispatch import OPERATORS

_GEMM_SPARSE24 = OPERATORS["gemm_sparse24"]


def gemm_sparse24(a: Tensor, weight: Sparse24Weight, bias: Tensor | None = None) -> Tensor:
    """`a @ weight.to_dense().T + bias` on the sparse tensor cores, accumulated in float32.

    An infinity or a NaN in `a` that meets a pruned zero may or may not reach the result.

    Args:
        a: `[..., M, K]`, of the weight's dtype.
        weight: an `[N, K]` `tileops.quant.Sparse24Weight`. It is read in place if K is a multiple
            of 16, and otherwise copied at each call.
        bias: `[N]`.
    """
    if not isinstance(weight, Sparse24Weight):
        raise TypeError(
            f"weight must be a tileops.quant.Sparse24Weight, got {type(weight).__name__}; "
            "make one with Sparse24Weight.from_dense"
        )
    return _GEMM_SPARSE24((a, weight._values, weight._positions, bias), ())[0]


class GemmSparse24Op(_Op):
    """`tileops.functional.gemm_sparse24`. Its roofline counts the dense product's operations."""

    def __init__(self) -> None:
        super().__init__(gemm_sparse24)

    def __call__(self, a: Tensor, weight: Sparse24Weight, bias: Tensor | None = None) -> Any:
        return self._call(a=a, weight=weight, bias=bias)
