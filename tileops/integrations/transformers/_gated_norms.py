"""The gated norms of transformers' recurrent layers, on `gated_rms_norm`."""

from typing import Any

import torch
from torch import Tensor

from tileops.functional import gated_rms_norm
from tileops.integrations.transformers._fallback import attempt, leave
from tileops.integrations.transformers._style import Style


class GatedNorm(Style):
    op = "gated_rms_norm"
    weight: Tensor
    variance_epsilon: float


class GateLast(GatedNorm):
    activation: str

    def fused(self, hidden_states: Tensor, gate: Tensor) -> Tensor | None:
        activation = "silu" if self.activation == "swish" else self.activation
        out = _normalised(self, hidden_states, gate, activation=activation)
        return None if out is None else out.to(hidden_states.dtype)


class GateFirst(GatedNorm):
    def fused(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor | None:
        return _gated_first(self, hidden_states, gate, None)


class GateFirstInGroups(GatedNorm):
    group_size: int

    def fused(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor | None:
        return _gated_first(self, hidden_states, gate, self.group_size)


def _gated_first(module: GatedNorm, x: Tensor, gate: Tensor | None, size: int | None) -> Any:
    if gate is None:
        return leave(module, "it was given no gate")
    out = _normalised(module, x, gate, gate_first=True, group_size=size)
    return None if out is None else out.to(torch.promote_types(x.dtype, module.weight.dtype))


def _normalised(module: GatedNorm, x: Tensor, gate: Tensor, **options: Any) -> Tensor | None:
    """The model's own scan gives float32, beside a gate that is narrower."""
    dtype, weight = torch.promote_types(x.dtype, gate.dtype), module.weight
    inputs = x.to(dtype), gate.to(dtype), weight if weight.dtype is dtype else weight.float()
    return attempt(module, gated_rms_norm, *inputs, module.variance_epsilon, **options)


KNOWN = {
    ("qwen3_next", "Qwen3NextRMSNormGated"): GateLast,
    ("kimi_linear", "KimiLinearRMSNormGated"): GateLast,
    ("zamba2", "Zamba2RMSNormGated"): GateFirstInGroups,
    ("bamba", "BambaRMSNormGated"): GateFirst,  # In later releases it is Zamba's.
}
