"""PyTorch's and transformers' norms, on `rms_norm` and `layer_norm`."""

from typing import Any

import torch
from torch import Tensor

from tileops import layers
from tileops.functional import layer_norm, rms_norm
from tileops.integrations.transformers._fallback import attempt, leave
from tileops.integrations.transformers._style import Style

_NOT_A_ROW = "it has no weight of one dimension"


class LayerNorm(Style, layers.LayerNorm):
    op = "layer_norm"

    def fused(self, input: Tensor) -> Tensor | None:
        shape = self.normalized_shape
        if input.shape[-len(shape) :] != shape:
            return None  # PyTorch raises.
        if len(shape) == 1:
            return attempt(self, layer_norm, input, self.weight, self.bias, self.eps)
        rows = input.flatten(-len(shape))
        out = attempt(self, layer_norm, rows, _flat(self.weight), _flat(self.bias), self.eps)
        return None if out is None else out.view(input.shape)


class RMSNorm(Style, layers.RMSNorm):
    op = "rms_norm"

    def fused(self, x: Tensor) -> Tensor | None:
        shape, eps = self.normalized_shape, self.eps
        if x.shape[-len(shape) :] != shape:
            return None  # PyTorch raises.
        if eps is None:  # PyTorch's default: the epsilon of the type that it computes in.
            eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
        if len(shape) == 1:
            return attempt(self, rms_norm, x, self.weight, eps)
        out = attempt(self, rms_norm, x.flatten(-len(shape)), _flat(self.weight), eps)
        return None if out is None else out.view(x.shape)


class _Norm(Style):
    op = "rms_norm"
    weight: Tensor
    eps: float
    variance_epsilon: float

    @staticmethod
    def obstacle(module: Any) -> str | None:
        weight = getattr(module, "weight", None)
        return _NOT_A_ROW if weight is None or weight.dim() != 1 else None

    def weighted(self, x: Tensor, eps: float, offset: float) -> Tensor | None:
        """For the norms that apply their weight in float32."""
        weight = getattr(self, "weight", None)
        if weight is None:
            return leave(self, _NOT_A_ROW)
        weight = weight if weight.dtype is x.dtype else weight.float()
        return attempt(self, rms_norm, x, weight, eps, weight_offset=offset)


class LlamaNorm(_Norm):
    def fused(self, hidden_states: Tensor) -> Tensor | None:
        weight = self.member("weight")
        if weight.dtype is hidden_states.dtype:
            return attempt(self, rms_norm, hidden_states, weight, self.variance_epsilon)
        out = attempt(self, rms_norm, hidden_states, None, self.variance_epsilon)
        return None if out is None else weight * out  # Promotes, as Llama.


class GptOssNorm(_Norm):
    def fused(self, hidden_states: Tensor) -> Tensor | None:
        return self.weighted(hidden_states, self.variance_epsilon, 0.0)


class GemmaNorm(_Norm):
    def fused(self, x: Tensor) -> Tensor | None:
        return self.weighted(x, self.eps, 1.0)


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()
