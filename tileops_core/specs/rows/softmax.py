"""Softmax along one dimension, and its backward."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, check_dim, check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Backward, Labels, Output, Spec


class Softmax(Spec):
    """`exp(x) / Σ exp(x)` along `dim`. As in PyTorch, a row is NaN if it holds NaN or +inf, or
    only -inf, and a scalar is a row of one."""

    name = "softmax"
    saves_outputs = True
    saved_only_for = MappingProxyType({"x": ()})
    backward_cost = 0.8

    def infer(self, x: Tensor, dim: int = -1) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_dim(dim, "x", x)
        return (Output(x.shape, x.dtype),)

    def reference(self, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        return (x.softmax(dim),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 5 * x.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        (grad,), out = backward.grads, backward.outputs["out"]
        grad = torch.zeros_like(out) if grad is None else grad
        dim = backward.arguments["dim"]
        (dx,) = backward.run(f"{self.name}_backward", grad=grad, out=out, dim=dim)
        return {"x": dx}

    def sharding(self, x: Tensor, dim: int, **_: Any) -> Labels:
        axes = tuple(None if axis == dim % x.dim() else axis for axis in range(x.dim()))
        return {"x": axes, "out": axes}


class SoftmaxBackward(Spec):
    """The gradient of `softmax`, given its result: `out * (grad - Σ grad * out)`."""

    name = "softmax_backward"
    outputs = ("dx",)

    def infer(self, grad: Tensor, out: Tensor, dim: int = -1) -> tuple[Output, ...]:
        check_dtype("out", out, FLOATS)
        check_dim(dim, "out", out)
        check_same_dtype("grad", grad, "out", out)
        check_shape("grad", grad, tuple(out.shape), "as out")
        return (Output(out.shape, out.dtype),)

    def reference(self, grad: Tensor, out: Tensor, dim: int) -> tuple[Tensor, ...]:
        return (out * (grad - (grad * out).sum(dim, keepdim=True)),)

    def flops(self, out: Tensor, **_: Any) -> int:
        return 4 * out.numel()
