"""Layer normalisation over the last dimension, and its backward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Backward, Labels, Output, Spec
from tileops_core.specs.rows.rms_norm import check_norm, gradient_of, inverse_rms


class LayerNorm(Spec):
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, with the biased variance."""

    name = "layer_norm"
    stacked = ("x",)

    def infer(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> tuple[Output, ...]:
        _check(x, weight, bias, eps)
        return (Output(x.shape, x.dtype),)

    def reference(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, ...]:
        centred = _centred(x)
        out = centred * inverse_rms(centred, eps)
        out = out if weight is None else out * weight
        return ((out if bias is None else out + bias).to(x.dtype),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 7 * x.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        found = backward.run("layer_norm_backward", grad=backward.grads[0], **backward.arguments)
        return dict(zip(self.tensor_names, found, strict=True))

    def sharding(self, x: Tensor, **_: Any) -> Labels:
        return dict.fromkeys(("x", "out"), (*range(x.dim() - 1), None))


class LayerNormBackward(Spec):
    """The gradients of `layer_norm`. That of an omitted tensor is empty."""

    name = "layer_norm_backward"
    stacked = ("grad", "x")
    outputs = ("dx", "dweight", "dbias")

    def infer(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> tuple[Output, ...]:
        _check(x, weight, bias, eps)
        check_same_dtype("grad", grad, "x", x)
        check_shape("grad", grad, tuple(x.shape), "as x")
        return Output(x.shape, x.dtype), gradient_of(weight, x), gradient_of(bias, x)

    def reference(
        self, grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, ...]:
        centred = _centred(x)
        scale = inverse_rms(centred, eps)
        normed = centred * scale
        scaled = grad if weight is None else grad * weight.to(normed.dtype)
        dx = scale * (_centred(scaled) - normed * (scaled * normed).mean(-1, keepdim=True))
        dweight, dbias = (
            x.new_empty(0) if like is None else terms.sum_to_size(like.shape).to(like.dtype)
            for like, terms in ((weight, grad * normed), (bias, grad.to(normed.dtype)))
        )
        return dx.to(x.dtype), dweight, dbias

    def flops(self, x: Tensor, **_: Any) -> int:
        return 14 * x.numel()


def _check(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> None:
    check_norm(x, weight, eps, 0.0)
    if bias is not None:
        check_dtype("bias", bias, (x.dtype, torch.float32))
        check_shape("bias", bias, (x.shape[-1],), "x's last dimension")


def _centred(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide - wide.mean(-1, keepdim=True)
