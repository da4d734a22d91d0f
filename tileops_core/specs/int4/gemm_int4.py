"""The product with a matrix of 4-bit weights, and the expansion that its backward pass needs."""

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import FLOATS, check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Backward, Output, Spec
from tileops_core.specs.int4.packing import check_packed, dequantize

WEIGHT = ("codes", "scales", "order", "n", "k", "group_size")
"""The arguments that make up an `[n, k]` weight, as `packing.py` describes."""


class _Int4Spec(Spec):
    checked = ("order",)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        yield Bound("order", given["order"], 0, given["k"] - 1)

    def check_values(self, **given: Any) -> None:
        super().check_values(**given)
        order, k = given["order"], given["k"]
        if order is not None and len(order.unique()) != k:
            raise ValueError(f"order must name each of the {k} columns once, and repeats one")


class GemmInt4(_Int4Spec):
    """`a @ weight.T + bias`, where a weight is `(code - zero) * scale`."""

    name = "gemm_int4"
    autocast = ("a", "bias")
    saved_only_for = MappingProxyType({"a": ()})
    backward_cost = 1.0

    def infer(
        self,
        a: Tensor,
        codes: Tensor,
        scales: Tensor,
        order: Tensor | None,
        bias: Tensor | None,
        n: int,
        k: int,
        group_size: int,
    ) -> tuple[Output, ...]:
        check_dtype("a", a, FLOATS)
        check_packed(codes, scales, order, n, k, group_size)
        if a.dim() == 0 or a.shape[-1] != k:
            raise ValueError(
                f"a must be [..., {k}] to agree in K with a weight of [{n}, {k}], "
                f"got shape {list(a.shape)}"
            )
        if bias is not None:
            check_same_dtype("bias", bias, "a", a)
            check_shape("bias", bias, (n,), "N")
        return (Output((*a.shape[:-1], n), a.dtype),)

    def reference(self, a: Tensor, bias: Tensor | None, **weight: Any) -> tuple[Tensor, ...]:
        out = a @ dequantize(**weight, dtype=a.dtype).T
        return (out if bias is None else out + bias,)

    def flops(self, a: Tensor, n: int, **_: Any) -> int:
        return 2 * a.numel() * n

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        grad, weight = backward.grads[0], {name: backward.arguments[name] for name in WEIGHT}
        rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
        found = {}
        if "a" in backward.needed:
            # Training has many rows, so expanding the weight costs little beside the product.
            (dense,) = backward.run("dequantize_int4", **weight, dtype=grad.dtype)
            (da,) = backward.run("gemm", a=rows, b=dense, trans_b=False)
            found["a"] = da.view(*grad.shape[:-1], da.shape[1])
        if "bias" in backward.needed:
            ones = rows.new_ones(1, rows.shape[0])
            found["bias"] = backward.run("gemm", a=ones, b=rows, trans_b=False)[0][0]
        return found


class DequantizeInt4(_Int4Spec):
    """The weight as a dense `[n, k]` matrix."""

    name = "dequantize_int4"

    def infer(
        self,
        codes: Tensor,
        scales: Tensor,
        order: Tensor | None,
        n: int,
        k: int,
        group_size: int,
        dtype: torch.dtype | None,
    ) -> tuple[Output, ...]:
        check_packed(codes, scales, order, n, k, group_size)
        if dtype is None or dtype not in FLOATS:
            raise TypeError(f"dtype must be one of {FLOATS}, got {dtype!r}")
        return (Output((n, k), dtype),)

    def reference(self, **arguments: Any) -> tuple[Tensor, ...]:
        return (dequantize(**arguments),)

    def flops(self, n: int, k: int, **_: Any) -> int:
        return 2 * n * k
