"""Transformers' gated MLPs, experts and routers, on TileOPs."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation

from tileops.functional import gated_activation, gemm, moe, moe_route
from tileops.integrations.transformers._fallback import attempt, leave
from tileops.integrations.transformers._style import Style
from tileops.layers import GatedMLP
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


class _Gated(Style):
    act_fn: nn.Module

    @staticmethod
    def obstacle(module: Any) -> str | None:
        activation = _activation_of(module)
        kind = type(activation)
        if kind not in _ACTIVATIONS:
            return f"it has the activation {kind.__name__}"
        if _FORWARDS[kind] is not kind.forward or "forward" in activation.__dict__:
            return "its activation's forward has been replaced"
        if has_hooks(activation):
            return "it has hooks on its activation, which a fused kernel would skip"
        return None

    @property
    def activation(self) -> str:
        kind = type(_activation_of(self))
        return _ACTIVATIONS.get(kind, kind.__name__)


def _activation_of(module: Any) -> Any:
    # Reading a submodule as an attribute costs a microsecond.
    activation = module._modules.get("act_fn")
    return module.act_fn if activation is None else activation


class MLP(_Gated, GatedMLP):  # type: ignore[override]
    op = "gated_activation"

    def fused(self, x: Tensor) -> Tensor | None:
        if reason := self.obstacle(self):
            return leave(self, reason)
        gate, up = self.member("gate_proj")(x), self.member("up_proj")(x)
        gated = attempt(self, gated_activation, gate, up, self.activation)
        # The projections have run, hooks and all, so only the rest is left to PyTorch.
        return self.member("down_proj")(self.act_fn(gate) * up if gated is None else gated)


class Experts(_Gated):
    op = "moe"
    gate_up_proj: Tensor
    down_proj: Tensor

    @staticmethod
    def obstacle(module: Any) -> str | None:
        if "_apply_gate" in module.__dict__:
            return "its gate has been replaced"
        return _Gated.obstacle(module)

    def fused(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor | None:
        if reason := self.obstacle(self):
            return leave(self, reason)
        tensors = hidden_states, self.gate_up_proj, self.down_proj, top_k_index, top_k_weights
        out = attempt(self, moe, *tensors, activation=self.activation)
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
