"""The product with a weight that has at most two non-zeros in every four along K."""

from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, check_axes, check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Output, Spec
from tileops_core.specs.sparse24.packing import expand, positions_shape


class GemmSparse24(Spec):
    """`a @ weight.T + bias`. `packing.py` says how `values` and `positions` hold the weight."""

    name = "gemm_sparse24"
    autocast = ("a", "values", "bias")

    def infer(
        self, a: Tensor, values: Tensor, positions: Tensor, bias: Tensor | None = None
    ) -> tuple[Output, ...]:
        check_dtype("a", a, FLOATS)
        check_same_dtype("weight", values, "a", a)
        check_axes("values", values, ("N", "K/2"))
        n, k = values.shape[0], 2 * values.shape[1]
        if k % 4:
            raise ValueError(f"the weight's K must be a multiple of 4, got {k}")
        if a.dim() < 2 or a.shape[-1] != k:
            raise ValueError(
                f"a must be [..., M, {k}] for a weight of shape {[n, k]}, got {list(a.shape)}"
            )
        check_dtype("positions", positions, (torch.int16,))
        check_shape("positions", positions, positions_shape(n, k), "N/16 and K, rounded up")
        if bias is not None:
            check_same_dtype("bias", bias, "a", a)
            check_shape("bias", bias, (n,), "N")
        return (Output((*a.shape[:-1], n), a.dtype),)

    def reference(
        self, a: Tensor, values: Tensor, positions: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, ...]:
        out = a @ expand(values, positions).T
        return (out if bias is None else out + bias,)

    def flops(self, a: Tensor, values: Tensor, **_: Any) -> int:
        """Those of the dense product, as sparse rates are quoted."""
        return 2 * a.numel() * values.shape[0]
