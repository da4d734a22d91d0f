"""Transformers' activations, gated MLPs, experts and routers, on TileOPs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation

from tileops.functional import activation, gated_activation, gemm, moe, moe_route
from tileops.integrations.transformers._fallback import attempt, leave, offer
from tileops.integrations.transformers._linear import Linear, project_and_add
from tileops.integrations.transformers._style import Style, is_bare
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


class Gated(Style):
    @staticmethod
    def obstacle(module: Any) -> str | None:
        function = _activation_of(module)
        kind = _kind_of(function)
        if kind not in _ACTIVATIONS:
            return f"it has the activation {kind.__name__}"
        if _FORWARDS[kind] is not kind.forward or "forward" in function.__dict__:
            return "its activation's forward has been replaced"
        if has_hooks(function):
            return "it has hooks on its activation, which a fused kernel would skip"
        return None

    @property
    def activation(self) -> str:
        kind = _kind_of(_activation_of(self))
        return _ACTIVATIONS.get(kind, kind.__name__)


def _activation_of(module: Any) -> Any:
    # Reading a submodule as an attribute costs a microsecond.
    name = "activation_fn" if "gate_up_proj" in module._modules else "act_fn"
    function = module._modules.get(name)
    return getattr(module, name) if function is None else function


def _kind_of(function: Any) -> Any:
    return type(function).original if isinstance(function, Gelu) else type(function)


class _DenseMLP(Gated):
    op = "gated_activation"

    def halves(self, x: Tensor) -> Sequence[Tensor]:
        """The gate's and the up projection's results, by calling their modules."""
        raise NotImplementedError

    def weights(self) -> Sequence[Tensor] | None:
        """Of the three projections, if nothing needs their modules to be called."""
        raise NotImplementedError

    def plus(self, x: Tensor, residual: Tensor | None) -> Tensor | None:
        if reason := self.obstacle(self):
            return leave(self, reason)
        weights, kind = self.weights() if is_rows(x) else None, self.activation
        out = None if weights is None else run_mlp(offer, x, weights, residual, kind)
        if out is not None:
            return out
        gate, up = self.halves(x)
        gated = attempt(self, gated_activation, gate, up, kind)
        if gated is None:  # The projections have run, hooks and all, so PyTorch does only this.
            gated = _activation_of(self)(gate) * up
        return project_and_add(self.member("down_proj"), gated, residual)

    def _bare_weights(self, *names: str) -> list[Tensor] | None:
        modules = [self.member(name) for name in names]
        bare = all(is_bare(each, Linear) and each.member("bias") is None for each in modules)
        return [each.member("weight") for each in modules] if bare else None


class MLP(_DenseMLP, GatedMLP):  # type: ignore[override]
    def fused(self, x: Tensor) -> Tensor | None:
        return self.plus(x, None)

    def halves(self, x: Tensor) -> Sequence[Tensor]:
        return self.member("gate_proj")(x), self.member("up_proj")(x)

    def weights(self) -> Sequence[Tensor] | None:
        return self._bare_weights("gate_proj", "up_proj", "down_proj")


class JoinedMLP(_DenseMLP):
    """Phi-3's, whose first two projections are one layer."""

    def fused(self, hidden_states: Tensor) -> Tensor | None:
        return self.plus(hidden_states, None)

    def halves(self, x: Tensor) -> Sequence[Tensor]:
        return self.member("gate_up_proj")(x).chunk(2, -1)

    def weights(self) -> Sequence[Tensor] | None:
        found = self._bare_weights("gate_up_proj", "down_proj")
        return None if found is None else (*found[0].chunk(2), found[1])


def mlp_and_add(module: Any, x: Tensor, residual: Tensor) -> Tensor:
    out = module.plus(x, residual) if is_bare(module, _DenseMLP) else None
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
        return Gated.obstacle(module)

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
