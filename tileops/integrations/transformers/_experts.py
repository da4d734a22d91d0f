"""Transformers' experts and routers, on TileOPs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ReLUSquaredActivation

from tileops.functional import gemm, moe, moe_route
from tileops.integrations.transformers._fallback import attempt, leave
from tileops.integrations.transformers._feed_forward import activation_name, gate_obstacle
from tileops.integrations.transformers._style import Style
from tileops_core.specs.experts.gate import Gate

Routing = tuple[Tensor, Tensor, Tensor]
"""The logits, the chosen experts' weights, and their ids."""
Getter = Callable[[str], Any]
"""Gives a module's tensor by its name."""


class Experts(Style):
    """Mixtral's."""

    op = "moe"
    activation: Any = property(activation_name)
    transposed = False
    """Whether it holds its matrices as `[E, K, N]`."""

    @staticmethod
    def obstacle(module: Any) -> str | None:
        return _replaced_gate(module) or gate_obstacle(module)

    @staticmethod
    def tensors(get: Getter) -> tuple[Any, ...]:
        """As `moe` takes them: the two stacks of matrices, and then any biases."""
        return get("gate_up_proj"), get("down_proj")

    @staticmethod
    def gate(module: Any) -> Gate:
        return Gate(activation_name(module))

    def fused(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor | None:
        if reason := self.obstacle(self):
            return leave(self, reason)
        routed = hidden_states, top_k_index, top_k_weights
        out = self._mix(*routed, partial(getattr, self), partial(attempt, self, moe))
        # The cast is what transformers does under autocast.
        return None if out is None else out.to(hidden_states.dtype)

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor, get: Getter, call: Any = moe) -> Any:
        first, second, *biases = self.tensors(get)
        options = dict(zip(Gate._fields, self.gate(self), strict=True))
        return call(x, first, second, ids, weights, *biases, **options)


class GptOssExperts(Experts):
    transposed = True

    @staticmethod
    def obstacle(module: Any) -> str | None:
        return _replaced_gate(module)

    @staticmethod
    def tensors(get: Getter) -> tuple[Any, ...]:
        biases = get("gate_up_proj_bias"), get("down_proj_bias")
        return get("gate_up_proj").mT, get("down_proj").mT, *biases

    @staticmethod
    def gate(module: Any) -> Gate:
        return Gate(interleaved=True, limit=module.limit, slope=module.alpha, offset=1.0)

    def fused(  # type: ignore[override]
        self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
    ) -> Tensor | None:
        return Experts.fused(self, hidden_states, router_indices, routing_weights)


class UngatedExperts(Experts):
    """Nemotron-H's."""

    @staticmethod
    def obstacle(module: Any) -> str | None:
        return gate_obstacle(module, ReLUSquaredActivation)

    @staticmethod
    def tensors(get: Getter) -> tuple[Any, ...]:
        return get("up_proj"), get("down_proj")

    @staticmethod
    def gate(module: Any) -> Gate:
        return Gate(activation_name(module), gated=False)


KNOWN: dict[tuple[str, str], type[Style]] = {("nemotron_h", "NemotronHExperts"): UngatedExperts}


def _replaced_gate(module: Any) -> str | None:
    return "its gate has been replaced" if "_apply_gate" in module.__dict__ else None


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
        return _rounded(self.route(self.logits(hidden_states), renormalize=self.norm_topk_prob))


class GptOssRouter(_Router):
    bias: Tensor

    def fused(self, hidden_states: Tensor) -> Routing | None:
        if hidden_states.dim() != 2:  # Its softmax is over the second dimension.
            return leave(self, "its input is not a matrix")
        return _rounded(self.route(attempt(self, gemm, hidden_states, self.weight, self.bias)))


def _rounded(found: Routing | None) -> Routing | None:
    """With weights in the logits' dtype."""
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
