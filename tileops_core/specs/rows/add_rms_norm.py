"""A residual connection and the RMS normalisation that follows it, and their backward."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import HALVES, Arguments, Case, Inputs, Known, Workload, viewed
from tileops_core.checks import check_same_dtype, check_shape
from tileops_core.spec import Backward, Options, Output, Spec
from tileops_core.specs.rows.common_cases import (
    HUGE,
    TRAINING,
    backward_cases,
    both_passes,
    row_cases,
)
from tileops_core.specs.rows.rms_norm import (
    RMSNorm,
    RMSNormBackward,
    check_norm,
    gradient_of,
    plain_rms_norm,
)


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

    def cases(self) -> Iterable[Case]:
        return _cases()

    def workloads(self) -> Iterable[Workload]:
        return both_passes("16384x4096", _sizes(16384, 4096), _plain_add_rms_norm)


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

    def cases(self) -> Iterable[Case]:
        def after(make: Inputs, given: dict[str, Any]) -> dict[str, Any]:
            total, grad_total = given.pop("x"), given.pop("residual")
            grad = make.randn(*total.shape)
            return {"grad": grad, "grad_total": grad_total, "total": total, **given}

        def huge(make: Inputs) -> dict[str, Any]:
            x = make.randn(*HUGE)
            return {"grad": x[2:], "grad_total": x[1:-1], "total": x[:-2]}

        yield from backward_cases(_cases(), after)
        yield Case("huge", "rows", huge, batched=("grad", "grad_total", "total"))


def _check_like(name: str, like: Tensor, **others: Tensor) -> None:
    for other, tensor in others.items():
        check_same_dtype(other, tensor, name, like)
        check_shape(other, tensor, tuple(like.shape), f"as {name}")


def _plain_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return plain_rms_norm(total, weight), total


def _sizes(*shape: int, weight: bool = True, **options: float) -> Arguments:
    return lambda make: {
        "x": make.randn(*shape),
        "residual": make.randn(*shape),
        "weight": make.randn(shape[-1]) if weight else None,
        **options,
    }


def _cases() -> Iterator[Case]:
    def cancelling(make: Inputs) -> dict[str, Any]:
        given = small(make)
        return {**given, "residual": -given["x"]}

    def huge(make: Inputs) -> dict[str, Any]:
        x = make.randn(*HUGE)
        return {"x": x[1:], "residual": x[:-1], "weight": make.randn(HUGE[1])}

    small = _sizes(3, 5, 128)
    yield from row_cases(_sizes, "residual", "x", "weight")
    yield Case("basic", "no_weight", _sizes(9, 128, weight=False), TRAINING)
    yield Case("basic", "options", _sizes(9, 128, eps=0.7, weight_offset=1.0), TRAINING)
    yield Case("basic", "total_unused", small, TRAINING, unused=("total",))
    yield Case("basic", "out_unused", small, TRAINING, unused=("out",))
    yield Case("extreme", "large", viewed(small, lambda x: x * 4000, "residual"), TRAINING, HALVES)
    zeros = [Known("out", 0.0), Known("total", 0.0)]
    yield Case("extreme", "cancelling", cancelling, TRAINING, known=zeros)
    yield Case("empty", "no_rows", _sizes(0, 128), TRAINING)
    yield Case("empty", "no_columns", _sizes(3, 0), TRAINING)
    yield Case("huge", "rows", huge, batched=("x", "residual"))
