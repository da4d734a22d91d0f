"""Matrix products."""

import torch
from torch import Tensor

from tileops_core.dispatch import OPERATORS

_GEMM = OPERATORS["gemm"]


def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    trans_a: bool = False,
    trans_b: bool = True,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`activation(a @ b.mT + bias)` by default, accumulated in float32. Differentiable.

    Args:
        a: `[..., M, K]`, or `[..., K, M]` with `trans_a`.
        b: `[N, K]`, or `[K, N]` without `trans_b`; it may also have `a`'s batch dimensions.
        bias: `[N]`.
        activation: `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`.
        out_dtype: the dtype of the `[..., M, N]` result; `a`'s by default.
    """
    return _GEMM((a, b, bias), (trans_a, trans_b, activation, out_dtype))[0]
