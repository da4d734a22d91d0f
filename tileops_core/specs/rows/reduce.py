"""The sum, mean, maximum or minimum along one dimension, and the backward of the last two."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import (
    FLOATS,
    check_choice,
    check_dim,
    check_dtype,
    check_flag,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Backward, Options, Output, Spec

KINDS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}
_EXTREMES = ("max", "min")


class Reduce(Spec):
    """As `torch.sum`, `mean`, `amax` and `amin`: NaN spreads, and ties share the gradient."""

    name = "reduce"
    saves_outputs = True

    def infer(
        self, x: Tensor, kind: str, dim: int = -1, keepdim: bool = False
    ) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_choice("kind", kind, KINDS)
        check_dim(dim, "x", x)
        check_flag("keepdim", keepdim)
        if kind in _EXTREMES and x.dim() and x.shape[dim] == 0:
            raise ValueError(
                f"x must not be empty along dim {dim} for {kind!r}, got {list(x.shape)}"
            )
        return (Output(_reduced(x, dim, keepdim), x.dtype),)

    def reference(self, x: Tensor, kind: str, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
        return (plain_reduce(x, kind, dim, bool(keepdim)),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return x.numel()

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return () if options[0] in _EXTREMES else ("x", "out")

    def gradients(self, backward: Backward) -> Mapping[str, Any]:
        x, kind, dim, _ = backward.arguments.values()
        (grad,), out = backward.grads, backward.outputs["out"]
        if grad is None:
            return {"x": None}
        shape = _reduced(x, dim, True)
        grad = grad.reshape(shape)
        if kind in _EXTREMES:
            (dx,) = backward.run("reduce_backward", grad=grad, out=out.reshape(shape), x=x, dim=dim)
            return {"x": dx}
        length = x.shape[dim] if x.shape else 1
        return {"x": (grad / length if kind == "mean" else grad).expand(x.shape)}


class ReduceBackward(Spec):
    """`grad`, shared between the elements of `x` along `dim` that equal `out`."""

    name = "reduce_backward"
    outputs = ("dx",)

    def infer(self, grad: Tensor, out: Tensor, x: Tensor, dim: int = -1) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_dim(dim, "x", x)
        for name, tensor in (("grad", grad), ("out", out)):
            check_same_dtype(name, tensor, "x", x)
            check_shape(name, tensor, tuple(_reduced(x, dim, True)), "as x, with 1 at dim")
        return (Output(x.shape, x.dtype),)

    def reference(self, grad: Tensor, out: Tensor, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        chosen = x == out
        return (grad / chosen.sum(dim, keepdim=True) * chosen,)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 3 * x.numel()


def _reduced(x: Tensor, dim: int, keepdim: bool) -> list[int]:
    shape = list(x.shape)
    if shape:
        dim = int(dim) % len(shape)
        shape[dim : dim + 1] = [1] if keepdim else []
    return shape


def plain_reduce(x: Tensor, kind: str, dim: int, keepdim: bool = False) -> Tensor:
    return KINDS[kind](x, dim, keepdim)
