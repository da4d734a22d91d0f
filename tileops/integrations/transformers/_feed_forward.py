"""Transformers' activations and gated MLPs, on TileOPs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import assume_constant_result
from transformers.activations import (
    GELUActivation,
    GELUTanh,
    NewGELUActivation,
    ReLUSquaredActivation,
    SiLUActivation,
)

from tileops.functional import activation, gated_activation
from tileops.integrations.transformers._fallback import attempt, leave, offer
from tileops.integrations.transformers._linear import Linear, project_and_add
from tileops.integrations.transformers._style import Style, is_bare, member
from tileops.layers import GatedMLP
from tileops.layers._fused import is_rows, run_mlp
from tileops.layers._plain import forwards_of, has_hooks

_ACTIVATIONS = {
    SiLUActivation: "silu",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    GELUActivation: "gelu",
    GELUTanh: "gelu_tanh",
    NewGELUActivation: "gelu_tanh",
}
_NAMES = {**_ACTIVATIONS, ReLUSquaredActivation: "relu2"}  # Only experts with no gate take that.
_FORWARDS = forwards_of(*_NAMES)


def gate_obstacle(module: Any, also: type | None = None) -> str | None:
    function = _activation_of(module)
    if (kind := _kind_of(function)) not in _ACTIVATIONS and kind is not also:
        return f"it has the activation {kind.__name__}"
    if _is_replaced(kind) or "forward" in function.__dict__:
        return "its activation's forward has been replaced"
    if has_hooks(function):
        return "it has hooks on its activation, which a fused kernel would skip"
    return None


def _activation_of(module: Any) -> Any:
    # Reading a submodule as an attribute costs a microsecond.
    name = "activation_fn" if "gate_up_proj" in module._modules else "act_fn"
    function = module._modules.get(name)
    return getattr(module, name) if function is None else function


def activation_name(module: Any) -> str:
    kind = _kind_of(_activation_of(module))
    return _NAMES.get(kind) or kind.__name__


def _kind_of(function: Any) -> Any:
    return type(function).original if isinstance(function, Gelu) else type(function)


@assume_constant_result
def _is_replaced(kind: Any) -> bool:
    return _FORWARDS[kind] is not kind.forward


class DenseMLP(Style):
    op = "gated_activation"
    obstacle = staticmethod(gate_obstacle)
    activation: Any = property(activation_name)


class MLP(DenseMLP, GatedMLP):  # type: ignore[override]
    def fused(self, x: Tensor) -> Tensor | None:
        return _mlp(self, x, None)


class JoinedMLP(DenseMLP):
    """Phi-3's, whose first two projections are one layer."""

    def fused(self, hidden_states: Tensor) -> Tensor | None:
        return _mlp(self, hidden_states, None)


def _mlp(module: Any, x: Tensor, residual: Tensor | None) -> Tensor | None:
    if reason := gate_obstacle(module):
        return leave(module, reason)
    joined, kind = isinstance(module, JoinedMLP), activation_name(module)
    names = ("gate_up_proj", "down_proj") if joined else ("gate_proj", "up_proj", "down_proj")
    layers = [member(module, name) for name in names]
    if is_rows(x) and all(
        is_bare(each, Linear) and member(each, "bias") is None for each in layers
    ):
        weights = [member(each, "weight") for each in layers]
        weights = [*weights[0].chunk(2), weights[1]] if joined else weights
        out = run_mlp(offer, x, weights, residual, kind)
        if out is not None:
            return out
    gate, up = layers[0](x).chunk(2, -1) if joined else (layers[0](x), layers[1](x))
    gated = attempt(module, gated_activation, gate, up, kind)
    if gated is None:  # The projections have run, hooks and all, so PyTorch does only this.
        gated = _activation_of(module)(gate) * up
    return project_and_add(layers[-1], gated, residual)


def mlp_and_add(module: Any, x: Tensor, residual: Tensor) -> Tensor:
    out = _mlp(module, x, residual) if is_bare(module, DenseMLP) else None
    return residual + module(x) if out is None else out


class Gelu(Style):
    """One that no gated MLP has taken over."""

    op = "activation"

    def fused(self, input: Tensor) -> Tensor | None:
        by_tanh = getattr(self, "approximate", None) == "tanh"
        kind = _ACTIVATIONS.get(type(self).original, "gelu_tanh" if by_tanh else "gelu")
        out = attempt(self, activation, input, kind)
        if out is None or input.is_contiguous():
            return out
        return torch.empty_like(input, dtype=out.dtype).copy_(out)  # PyTorch keeps the layout.
