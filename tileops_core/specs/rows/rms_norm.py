"""Root-mean-square normalisation over the last dimension, and its backward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, check_dtype, check_number, check_same_dtype, check_shape
from tileops_core.spec import Backward, Labels, Output, Spec


class RMSNorm(Spec):
    """`x / sqrt(mean(x²) + eps) * (weight + weight_offset)`; the last factor needs a weight."""

    name = "rms_norm"
    stacked = ("x",)

    def infer(
        self, x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, weight_offset: float = 0.0
    ) -> tuple[Output, ...]:
        check_norm(x, weight, eps, weight_offset)
        return (Output(x.shape, x.dtype),)

    def reference(
        self, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float
    ) -> tuple[Tensor, ...]:
        normed = x * inverse_rms(x, eps)
        if weight is not None:
            normed = normed * (weight.to(normed.dtype) + weight_offset)
        return (normed.to(x.dtype),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 4 * x.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        dx, dweight = backward.run(
            "rms_norm_backward", grad=backward.grads[0], **backward.arguments
        )
        return {"x": dx, "weight": dweight}

    def sharding(self, x: Tensor, **_: Any) -> Labels:
        return dict.fromkeys(("x", "out"), (*range(x.dim() - 1), None))


class RMSNormBackward(Spec):
    """The gradients of `rms_norm`. With no weight, `dweight` is empty."""

    name = "rms_norm_backward"
    stacked = ("grad", "x")
    outputs = ("dx", "dweight")

    def infer(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
    ) -> tuple[Output, ...]:
        check_norm(x, weight, eps, weight_offset)
        check_same_dtype("grad", grad, "x", x)
        check_shape("grad", grad, tuple(x.shape), "as x")
        return Output(x.shape, x.dtype), gradient_of(weight, x)

    def reference(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, weight_offset: float
    ) -> tuple[Tensor, ...]:
        scale = inverse_rms(x, eps)
        normed = x * scale
        scaled = grad if weight is None else grad * (weight.to(normed.dtype) + weight_offset)
        dx = (scale * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))).to(x.dtype)
        if weight is None:
            return dx, x.new_empty(0)
        return dx, (grad * normed).sum_to_size(weight.shape).to(weight.dtype)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 10 * x.numel()


def check_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> None:
    check_dtype("x", x, FLOATS)
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    if weight is not None:
        check_dtype("weight", weight, (x.dtype, torch.float32))
        check_shape("weight", weight, (x.shape[-1],), "x's last dimension")
    check_number("eps", eps)
    check_number("weight_offset", weight_offset)
    if eps < 0:
        raise ValueError(f"eps must be at least 0, got {eps}")


def gradient_of(vector: Tensor | None, x: Tensor) -> Output:
    return Output((0,), x.dtype) if vector is None else Output(vector.shape, vector.dtype)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    # At least float32, as in PyTorch: a float16 square overflows from 256.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
