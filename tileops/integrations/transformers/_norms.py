"""Transformers' RMS norms, on `rms_norm`."""

from typing import Any

from torch import Tensor

from tileops.functional import rms_norm
from tileops.integrations.transformers._style import Style


class _Norm(Style):
    op = "rms_norm"
    weight: Tensor
    eps: float
    variance_epsilon: float

    @staticmethod
    def obstacle(module: Any) -> str | None:
        weight = getattr(module, "weight", None)
        return "has no weight of one dimension" if weight is None or weight.dim() != 1 else None


class LlamaNorm(_Norm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype is hidden_states.dtype:
            return rms_norm(hidden_states, weight, self.variance_epsilon)
        return weight * rms_norm(hidden_states, None, self.variance_epsilon)  # Promotes, as Llama.


class GptOssNorm(_Norm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, _usable(self.weight, hidden_states), self.variance_epsilon)


class GemmaNorm(_Norm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, _usable(self.weight, x), self.eps, weight_offset=1.0)


def _usable(weight: Tensor, x: Tensor) -> Tensor:
    return weight if weight.dtype is x.dtype else weight.float()
