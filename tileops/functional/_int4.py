"""The product with 4-bit weights."""

from typing import Any

from torch import Tensor

from tileops.functional._op import _Op
from tileops.quant._int4 import Int4Weight
from tileops_core.dispatch import OPERATORS

_GEMM_INT4 = OPERATORS["gemm_int4"]


def gemm_int4(a: Tensor, weight: Int4Weight, bias: Tensor | None = None) -> Tensor:
    """`a @ weight.dequantize().T + bias`, accumulated in float32. Differentiable in `a` and `bias`.

    The forward pass never stores the dense weight. The backward pass does, until it returns.

    Args:
        a: `[..., K]`.
        weight: an `[N, K]` `tileops.quant.Int4Weight`.
        bias: `[N]`.
    """
    if not isinstance(weight, Int4Weight):
        raise TypeError(
            f"weight must be a tileops.quant.Int4Weight, got {type(weight).__name__}; "
            "make one with Int4Weight.quantize, from_gptq or from_awq"
        )
    tensors = (a, weight._codes, weight._scales, weight._order, bias)
    return _GEMM_INT4(tensors, (weight._n, weight._k, weight._group_size))[0]


class GemmInt4Op(_Op):
    """`tileops.functional.gemm_int4`."""

    def __init__(self) -> None:
        super().__init__(gemm_int4)

    def __call__(self, a: Tensor, weight: Int4Weight, bias: Tensor | None = None) -> Any:
        return self._call(a=a, weight=weight, bias=bias)
