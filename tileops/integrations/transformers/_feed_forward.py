"""Transformers' gated MLPs, experts and routers, on TileOPs."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation

from tileops.functional import gemm, moe, moe_route
from tileops.integrations.transformers._style import Style
from tileops.layers import GatedMLP
from tileops.layers._moe import router_logits
from tileops_core.errors import UnsupportedError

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


class _Gated(Style):
    act_fn: nn.Module

    @staticmethod
    def obstacle(module: Any) -> str | None:
        activation = module.act_fn
        if type(activation) not in _ACTIVATIONS:
            return f"has the activation {type(activation).__name__}"
        if activation._forward_hooks or activation._forward_pre_hooks:
            return "has hooks on its activation, which a fused kernel would skip"
        return None

    @property
    def activation(self) -> str:
        kind = type(self.act_fn)
        if kind not in _ACTIVATIONS:
            raise UnsupportedError(
                f"TileOPs has no activation like {kind.__name__}; set act_fn before patching"
            )
        return _ACTIVATIONS[kind]


class MLP(_Gated, GatedMLP):  # type: ignore[override]
    op = "gated_activation"


class Experts(_Gated):
    op = "moe"
    gate_up_proj: Tensor
    down_proj: Tensor

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        matrices = self.gate_up_proj, self.down_proj
        out = moe(hidden_states, *matrices, top_k_index, top_k_weights, activation=self.activation)
        return out.to(hidden_states.dtype)  # As transformers does under autocast.


class _Router(Style):
    """Ids stay int64, as experts that are left in PyTorch need them."""

    op = "moe_route"
    weight: Tensor
    top_k: int
    hidden_dim: int
    norm_topk_prob: bool


class MixtralRouter(_Router):
    def forward(self, hidden_states: Tensor) -> Routing:
        logits = gemm(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        ids, weights = moe_route(logits, self.top_k)
        return logits, weights, ids.long()


class QwenRouter(_Router):
    def forward(self, hidden_states: Tensor) -> Routing:
        logits = gemm(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        ids, weights = moe_route(logits, self.top_k, renormalize=self.norm_topk_prob)
        return logits, weights.to(logits.dtype), ids.long()


class DeepSeekRouter(_Router):
    e_score_correction_bias: Tensor
    routed_scaling_factor: float
    num_group: int
    topk_group: int

    def forward(self, hidden_states: Tensor) -> Routing:
        logits = router_logits(hidden_states.reshape(-1, self.hidden_dim), self.weight)
        ids, weights = moe_route(
            logits,
            self.top_k,
            scoring="sigmoid",
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            bias=self.e_score_correction_bias.float(),
            groups=self.num_group,
            top_groups=self.topk_group,
        )
        return logits, weights, ids.long()
