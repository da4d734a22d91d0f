"""Transformers' activations, gated MLPs, experts and routers, on TileOPs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import assume_constant_result
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation

from tileops.functional import activation, gated_activation, gemm, moe, moe_route
from tileops.integrations.transformers._fallback import attempt, leave, offer
from tileops.integrations.transformers._linear import Linear, project_and_add
from tileops.integrations.transformers._style import Style, is_bare, member
from tileops.layers import GatedMLP
from tileops.layers._fused import is_rows, run_mlp
from tileops.layers._plain import forwards_of, has_hooks

Routing = tuple[Tensor, Tensor, Tensor]
"""The logits, the chosen experts' weights, and their ids."""

_ACTIVATIONS = {
    SiLUActivation: "silu",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    GELUActivation: "gelu",
    GELUTanh: "gelu_tanh",
    NewGELUActivation: "gelu_tanh",
}
_FORWARDS = forwards_of(*_ACTIVATIONS)


def _gate_obstacle(module: Any) -> str | None:
    function = _activation_of(module)
    if (kind := _kind_of(function)) not in _ACTIVATIONS:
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


def _activation_name(module: Any) -> str:
    kind = _kind_of(_activation_of(module))
    return _ACTIVATIONS.get(kind) or kind.__name__


def _kind_of(function: Any) -> Any:
    return type(function).original if isinstance(function, Gelu) else type(function)


@assume_constant_result
def _is_replaced(kind: Any) -> bool:
    return _FORWARDS[kind] is not kind.forward


class Gated(Style):
    obstacle = staticmethod(_gate_obstacle)
    activation: Any = property(_activation_name)


class _DenseMLP(Gated):
    op = "gated_activation"


class MLP(_DenseMLP, GatedMLP):  # type: ignore[override]
    def fused(self, x: Tensor) -> Tensor | None:
        return _mlp(self, x, None)


class JoinedMLP(_DenseMLP):
    """Phi-3's, whose first two projections are one layer."""

    def fused(self, hidden_states: Tensor) -> Tensor | None:
        return _mlp(self, hidden_states, None)


def _mlp(module: Any, x: Tensor, residual: Tensor | None) -> Tensor | None:
    if reason := _gate_obstacle(module):
        return leave(module, reason)
    joined, kind = isinstance(module, JoinedMLP), _activation_name(module)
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
    out = _mlp(module, x, residual) if is_bare(module, _DenseMLP) else None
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


class Experts(Gated):
    op = "moe"
    gate_up_proj: Tensor
    down_proj: Tensor

    @staticmethod
    def obstacle(module: Any) -> str | None:
        if "_apply_gate" in module.__dict__:
            return "its gate has been replaced"
        return _gate_obstacle(module)

    def fused(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor | None:
        if reason := self.obstacle(self):
            return leave(self, reason)
        tensors = hidden_states, self.gate_up_proj, self.down_proj, top_k_index, top_k_weights
        out = attempt(self, moe, *tensors, activation=_activation_name(self))
        # The cast is what transformers does under autocast.
        return None if out is None else out.to(hidden_states.dtype)


class _Router(Style):
    op = "moe_route"
    weight: Tensor
    top_k: int
    hidden_dim: int
    norm_topk_prob: bool

    def logits(self, hidden_states: Tensor) -> Tensor | None:
        return attempt(self, gemm, hidden_states.reshape(-1, self.hidden_dim), self.weight)

    def route(self, logits: Tensor | None, **options: Any) -> Routing | None:
        if logits is None:
            return None
        found = attempt(self, moe_route, logits, self.top_k, **options)
        # Ids stay int64, as experts that are left in PyTorch need them.
        return None if found is None else (logits, found[1], found[0].long())


class MixtralRouter(_Router):
    def fused(self, hidden_states: Tensor) -> Routing | None:
        return self.route(self.logits(hidden_states))


class QwenRouter(_Router):
    def fused(self, hidden_states: Tensor) -> Routing | None:
        found = self.route(self.logits(hidden_states), renormalize=self.norm_topk_prob)
        return None if found is None else (found[0], found[1].to(found[0].dtype), found[2])


class DeepSeekRouter(_Router):
    e_score_correction_bias: Tensor
    routed_scaling_factor: float
    num_group: int
    topk_group: int

    def logits(self, hidden_states: Tensor) -> Tensor | None:
        """In float32 or wider, since rounded logits tie. The weight may be wider than the input."""
        x, weight = hidden_states.reshape(-1, self.hidden_dim), self.weight
        wide = torch.promote_types(x.dtype, torch.float32)
        rounded = weight.to(x.dtype)
        logits = attempt(self, gemm, x, rounded, out_dtype=wide)
        if logits is None or weight.itemsize <= x.itemsize:
            return logits
        # Tensor cores take 16 bits, so add what rounding lost.
        return logits + gemm(x, (weight - rounded).detach().to(x.dtype), out_dtype=wide)

    def fused(self, hidden_states: Tensor) -> Routing | None:
        return self.route(
            self.logits(hidden_states),
            scoring="sigmoid",
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            bias=self.e_score_correction_bias.float(),
            groups=self.num_group,
            top_groups=self.topk_group,
        )
