"""A linear layer with a LoRA adapter."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tileops_core.checks import (
    check_axes,
    check_dtype,
    check_flag,
    check_number,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Backward, Options, Output, Spec
from tileops_core.specs.matmul.gemm import (
    Gemm,
    bias_gradient,
    check_linear,
    first_gradient,
    weight_gradient,
)

_INPUTS = ("a", "dropped")


class LowRankGemm(Spec):
    """`a @ b.T + bias + low @ up.T + residual`, where `low = scale * dropped @ down.T`.

    `dropped` is `a` after any dropout, and `a` by default. The adapter may be in float32, and is
    then rounded to `a`'s dtype for the products. `low` is for the backward pass.
    """

    name = "low_rank_gemm"
    outputs = ("out", "low")
    stacked = ("a", "dropped", "residual")
    autocast = ("a", "b", "bias", "dropped")
    saves_outputs = True
    for_backward = ("low",)
    saved_only_for = MappingProxyType({"residual": (), "a": ("b", "down")})

    def infer(
        self,
        a: Tensor,
        b: Tensor,
        down: Tensor,
        up: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        dropped: Tensor | None = None,
        scale: float = 1.0,
    ) -> tuple[Output, ...]:
        check_linear(a, "b", b)
        check_dtype("down", down, (a.dtype, torch.float32))
        check_same_dtype("up", up, "down", down)
        check_axes("down", down, ("rank", "K"))
        rank = down.shape[0]
        check_shape("down", down, (rank, b.shape[1]), "the rank and K")
        check_shape("up", up, (b.shape[0], rank), "N and the rank")
        if dropped is not None:
            check_same_dtype("dropped", dropped, "a", a)
            check_shape("dropped", dropped, tuple(a.shape), "as a")
        check_number("scale", scale)
        return *Gemm().infer(a, b, bias, residual), Output((*a.shape[:-1], rank), a.dtype)

    def reference(self, a: Tensor, dropped: Tensor | None, **given: Any) -> tuple[Tensor, ...]:
        down, up = (given[name].to(a.dtype) for name in ("down", "up"))
        low = linear(a if dropped is None else dropped, down) * given["scale"]
        out = linear(a, given["b"], given["bias"]) + linear(low, up)
        return out if given["residual"] is None else out + given["residual"], low

    def flops(self, a: Tensor, b: Tensor, down: Tensor, up: Tensor, **_: Any) -> int:
        return 2 * a.shape[:-1].numel() * (b.numel() + down.numel() + up.numel())

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return ("out",)

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        given, needed, run = backward.arguments, backward.needed, backward.run
        a, b, down, up, dropped = (given[name] for name in ("a", "b", "down", "up", "dropped"))
        found = {"residual": first_gradient(backward, like=b)}
        grad, grad_low = found["residual"].to(b.dtype), backward.grads[1]
        saved = {"grad": grad, "source": a if dropped is None else dropped}
        saved["low"] = backward.outputs["low"]
        if grad_low is None and needed >= {"down", "up"}:
            adapter = {"b": b, "down": down, "up": up, "scale": given["scale"]}
            forms = {"dropout": dropped is not None, "inputs": not needed.isdisjoint(_INPUTS)}
            results = run(LowRankGemmBackward.name, **saved, **adapter, **forms)
            found |= zip((*_INPUTS, "down", "up"), results, strict=True)
        else:
            found |= _step_by_step(backward, grad_low, **saved)
        if "b" in needed:
            found["b"] = weight_gradient(run, grad, a)
        if "bias" in needed:
            found["bias"] = bias_gradient(run, grad)
        return found


def _step_by_step(
    backward: Backward, grad_low: Tensor | None, grad: Tensor, source: Tensor, low: Tensor
) -> dict[str, Tensor]:
    """For any choice of gradients."""
    given, needed, run, found = (
        backward.arguments,
        backward.needed,
        backward.run,
        dict[str, Tensor](),
    )
    (dlow,) = run("gemm", a=grad, b=given["up"].to(grad.dtype), trans_b=False)
    dlow = (dlow if grad_low is None else dlow + grad_low) * given["scale"]
    if (read := "a" if given["dropped"] is None else "dropped") in needed:
        (found[read],) = run("gemm", a=dlow, b=given["down"].to(grad.dtype), trans_b=False)
    if "a" in needed:
        (found["a"],) = run("gemm", a=grad, b=given["b"], residual=found.get("a"), trans_b=False)
    for name, left, right in (("down", dlow, source), ("up", grad, low)):
        if name in needed:
            found[name] = weight_gradient(run, left, right, given[name].dtype)
    return found


class LowRankGemmBackward(Spec):
    """The gradients of `low_rank_gemm`'s adapter, and if asked, of its `inputs`. They are one op,
    since fine-tuning is bound by the host.

    `source` is what the adapter read. Without `dropout` that is `a`, and `ddropped` is empty.
    """

    name = "low_rank_gemm_backward"
    outputs = ("da", "ddropped", "ddown", "dup")
    stacked = ("grad", "source", "low")

    def infer(
        self,
        grad: Tensor,
        source: Tensor,
        low: Tensor,
        b: Tensor,
        down: Tensor,
        up: Tensor,
        scale: float = 1.0,
        dropout: bool = False,
        inputs: bool = True,
    ) -> tuple[Output, ...]:
        results = LowRankGemm().infer(source, b, down, up, scale=scale)
        for name, tensor, like in zip(("grad", "low"), (grad, low), results, strict=True):
            check_same_dtype(name, tensor, "source", source)
            check_shape(name, tensor, tuple(like.shape), "as the forward pass gives")
        check_flag("dropout", dropout)
        check_flag("inputs", inputs)
        shapes = (source.shape if wanted else (0,) for wanted in (inputs, inputs and dropout))
        adapter = (Output(matrix.shape, matrix.dtype) for matrix in (down, up))
        return *(Output(shape, source.dtype) for shape in shapes), *adapter

    def reference(self, grad: Tensor, source: Tensor, **given: Any) -> tuple[Tensor, ...]:
        dlow = grad @ given["up"].to(grad.dtype) * given["scale"]
        inputs = [grad.new_empty(0)] * 2
        if given["inputs"]:
            da, ddropped = grad @ given["b"], dlow @ given["down"].to(grad.dtype)
            inputs = [da, ddropped] if given["dropout"] else [da + ddropped, inputs[1]]
        pairs = (dlow, source), (grad, given["low"])
        return *inputs, *(left.flatten(0, -2).T @ right.flatten(0, -2) for left, right in pairs)

    def flops(self, grad: Tensor, b: Tensor, down: Tensor, up: Tensor, **given: Any) -> int:
        each = given["inputs"] * (b.numel() + down.numel()) + down.numel() + 2 * up.numel()
        return 2 * grad.shape[:-1].numel() * each
