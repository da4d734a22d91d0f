"""Several linear layers on one input, as attention's and a gated MLP's. Each weight stays a tensor
of its own."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tileops_core.checks import check_choice, check_shape
from tileops_core.spec import Backward, Options, Output, Run, Spec
from tileops_core.specs.matmul.gemm import (
    Gemm,
    bias_gradient,
    check_linear,
    first_gradient,
    weight_gradient,
)
from tileops_core.specs.rows.activation_backward import ACTIVATIONS


class JoinedGemm(Spec):
    """`a @ b.T + bias`, for each of three weights."""

    name = "joined_gemm"
    outputs = ("out0", "out1", "out2")
    stacked = ("a",)
    autocast = ("a", "b0", "b1", "b2", "bias0", "bias1", "bias2")

    def infer(
        self,
        a: Tensor,
        b0: Tensor,
        b1: Tensor,
        b2: Tensor,
        bias0: Tensor | None = None,
        bias1: Tensor | None = None,
        bias2: Tensor | None = None,
    ) -> tuple[Output, ...]:
        layers = enumerate([(b0, bias0), (b1, bias1), (b2, bias2)])
        return tuple(check_linear(a, f"b{i}", *layer) for i, layer in layers)

    def reference(self, a: Tensor, **given: Any) -> tuple[Tensor, ...]:
        return tuple(linear(a, given[f"b{i}"], given[f"bias{i}"]) for i in range(3))

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        layers = ({"b": given[f"b{i}"], "bias": given[f"bias{i}"]} for i in range(3))
        return tuple(run("gemm", a=given["a"], **layer)[0] for layer in layers)

    def flops(self, a: Tensor, b0: Tensor, b1: Tensor, b2: Tensor, **_: Any) -> int:
        return 2 * a.numel() * (b0.shape[0] + b1.shape[0] + b2.shape[0])

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        grads = dict(zip(("b0", "b1", "b2"), backward.grads, strict=True))
        found = _linear_gradients(backward, grads)
        for i, grad in enumerate(backward.grads):
            if f"bias{i}" in backward.needed:
                found[f"bias{i}"] = bias_gradient(backward.run, grad)
        return found


class GatedGemm(Spec):
    """`activation(a @ gate.T) * (a @ up.T)`, where no gradient is needed."""

    name = "gated_gemm"
    stacked = ("a",)
    autocast = ("a", "gate", "up")

    def infer(
        self, a: Tensor, gate: Tensor, up: Tensor, activation: str = "silu"
    ) -> tuple[Output, ...]:
        check_choice("activation", activation, ACTIVATIONS)
        check_shape("up", up, tuple(gate.shape), "as gate")
        check_linear(a, "up", up)
        return (check_linear(a, "gate", gate),)

    def reference(self, a: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
        return (ACTIVATIONS[activation](linear(a, gate)) * linear(a, up),)

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        return _open_gate(run, given)[:1]

    def flops(self, a: Tensor, gate: Tensor, **_: Any) -> int:
        return 4 * a.numel() * gate.shape[0]


class GatedMLP(Spec):
    """`gated_gemm(a, gate, up) @ down.T + residual`, for training.

    `gates` and `ups` are for the backward pass, which forms their product again. Keeping that too
    would add a quarter to what a Llama's layer saves.
    """

    name = "gated_mlp"
    outputs = ("out", "gates", "ups")
    stacked = ("a", "residual")
    autocast = ("a", "gate", "up", "down")
    saves_outputs = True
    saved_only_for = MappingProxyType({"residual": (), "a": ("gate", "up")})

    def infer(
        self,
        a: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        residual: Tensor | None = None,
        activation: str = "silu",
    ) -> tuple[Output, ...]:
        (inner,) = GatedGemm().infer(a, gate, up, activation)
        gated = torch.empty(inner.shape, dtype=inner.dtype, device="meta")
        check_linear(gated, "down", down)
        return *Gemm().infer(gated, down, None, residual), inner, inner

    def reference(self, a: Tensor, residual: Tensor | None, **given: Any) -> tuple[Tensor, ...]:
        gates, ups = linear(a, given["gate"]), linear(a, given["up"])
        out = linear(ACTIVATIONS[given["activation"]](gates) * ups, given["down"])
        return out if residual is None else out + residual, gates, ups

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        gated, *kept = _open_gate(run, given)
        return *run("gemm", a=gated, b=given["down"], residual=given["residual"]), *kept

    def flops(self, a: Tensor, gate: Tensor, down: Tensor, **_: Any) -> int:
        return 2 * a.shape[:-1].numel() * (2 * gate.numel() + down.numel())

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return ("out",)

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        given, run, outputs = backward.arguments, backward.run, backward.outputs
        inner = {"gate": outputs["gates"], "up": outputs["ups"], "activation": given["activation"]}
        found = {"residual": first_gradient(backward, like=outputs["gates"])}
        grad = found["residual"].to(given["down"].dtype)
        rebuilds, deeper = "down" in backward.needed, backward.needed & {"a", "gate", "up"}
        if rebuilds and not deeper:
            found["down"] = weight_gradient(run, grad, run("gated_activation", **inner)[0])
        if deeper:
            (pulled,) = run("gemm", a=grad, b=given["down"], trans_b=False)
            op = "gated_activation_rebuild" if rebuilds else "gated_activation_backward"
            through = [*run(op, grad=pulled, **inner)]
            del pulled
            if rebuilds:
                found["down"] = weight_gradient(run, grad, through.pop())
            pairs = zip(("gate", "up"), through, backward.grads[1:], strict=True)
            grads = {name: x if own is None else x + own for name, x, own in pairs}
            found |= _linear_gradients(backward, grads)
        return found


def _open_gate(run: Run, given: Mapping[str, Any]) -> tuple[Tensor, ...]:
    gates, ups = (run("gemm", a=given["a"], b=given[name])[0] for name in ("gate", "up"))
    return *run("gated_activation", gate=gates, up=ups, activation=given["activation"]), gates, ups


def _linear_gradients(backward: Backward, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of `a` and the named weights. Each product adds its part of the first to the last one's."""
    given, run, found = backward.arguments, backward.run, dict[str, Tensor]()
    for name, grad in reversed([*grads.items()]):  # Attention's largest part comes last.
        if "a" in backward.needed:
            operands = {"a": grad, "b": given[name], "residual": found.get("a")}
            (found["a"],) = run("gemm", **operands, trans_b=False)
        if name in backward.needed:
            found[name] = weight_gradient(run, grad, given["a"])
    return found
