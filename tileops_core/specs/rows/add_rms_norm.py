"""A residual connection and the RMS normalisation that follows it, and their backward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import check_same_dtype, check_shape
from tileops_core.spec import Backward, Labels, Options, Output, Run, Spec
from tileops_core.specs.rows.rms_norm import RMSNorm, RMSNormBackward, check_norm, gradient_of


class AddRMSNorm(Spec):
    """`total = x + residual`, and `rms_norm(total)`."""

    name = "add_rms_norm"
    stacked = ("x", "residual")
    outputs = ("out", "total")
    saves_outputs = True

    def infer(
        self,
        x: Tensor,
        residual: Tensor,
        weight: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
    ) -> tuple[Output, ...]:
        check_norm(x, weight, eps, weight_offset)
        _check_like("x", x, residual=residual)
        return (Output(x.shape, x.dtype),) * 2

    def reference(self, x: Tensor, residual: Tensor, **norm: Any) -> tuple[Tensor, ...]:
        total = x + residual
        return *RMSNorm().reference(total, **norm), total

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        (total,) = run("add", a=given.pop("x"), b=given.pop("residual"))
        return *run("rms_norm", x=total, **given), total

    def flops(self, x: Tensor, **_: Any) -> int:
        return 5 * x.numel()

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return "x", "residual", "out"

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        (grad, grad_total), total = backward.grads, backward.outputs["total"]
        norm = {name: backward.arguments[name] for name in ("weight", "eps", "weight_offset")}
        norm["grad"] = torch.zeros_like(total) if grad is None else grad
        if grad_total is None:
            dx, dweight = backward.run("rms_norm_backward", x=total, **norm)
        else:
            dx, dweight = backward.run(
                "add_rms_norm_backward", grad_total=grad_total, total=total, **norm
            )
        return {"x": dx, "residual": dx, "weight": dweight}

    def sharding(self, x: Tensor, **_: Any) -> Labels:
        return dict.fromkeys(("x", "residual", "out", "total"), (*range(x.dim() - 1), None))


class AddRMSNormBackward(Spec):
    """The gradients of `add_rms_norm`. `dx` is the residual's too."""

    name = "add_rms_norm_backward"
    stacked = ("grad", "grad_total", "total")
    outputs = ("dx", "dweight")

    def infer(
        self,
        grad: Tensor,
        grad_total: Tensor,
        total: Tensor,
        weight: Tensor | None = None,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
    ) -> tuple[Output, ...]:
        check_norm(total, weight, eps, weight_offset)
        _check_like("total", total, grad=grad, grad_total=grad_total)
        return Output(total.shape, total.dtype), gradient_of(weight, total)

    def reference(
        self, grad: Tensor, grad_total: Tensor, total: Tensor, **norm: Any
    ) -> tuple[Tensor, ...]:
        dx, dweight = RMSNormBackward().reference(grad, total, **norm)
        return dx + grad_total, dweight

    def flops(self, total: Tensor, **_: Any) -> int:
        return 11 * total.numel()


def _check_like(name: str, like: Tensor, **others: Tensor) -> None:
    for other, tensor in others.items():
        check_same_dtype(other, tensor, name, like)
        check_shape(other, tensor, tuple(like.shape), f"as {name}")
