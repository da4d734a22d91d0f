"""PyTorch's and transformers' norms, on `rms_norm` and `layer_norm`."""

from typing import Any

import torch
from torch import Tensor

from tileops import layers
from tileops.functional import add_rms_norm, layer_norm, rms_norm
from tileops.integrations.transformers._fallback import attempt, leave, offer
from tileops.integrations.transformers._style import Style, is_bare
from tileops.layers._plain import is_plain_tensor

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


class Norm(Style):
    op = "rms_norm"
    weight: Tensor
    promotes = False
    """Whether a wider weight widens the result."""

    @staticmethod
    def obstacle(module: Any) -> str | None:
        weight = getattr(module, "weight", None)
        return _NOT_A_ROW if weight is None or weight.dim() != 1 else None


class GptOssNorm(Norm):
    def fused(self, hidden_states: Tensor) -> Tensor | None:
        return _normalised(self, hidden_states)


class LlamaNorm(GptOssNorm):
    promotes = True


class GemmaNorm(Norm):
    def fused(self, x: Tensor) -> Tensor | None:
        return _normalised(self, x)


class Gemma4Norm(Style):
    """Some have no weight."""

    op = "rms_norm"

    def fused(self, hidden_states: Tensor) -> Tensor | None:
        weight: Any = self.weight if self.with_scale else None
        if weight is not None and weight.dtype is not hidden_states.dtype:
            weight = weight.float()
        eps = getattr(self, "variance_epsilon" if "variance_epsilon" in self.__dict__ else "eps")
        return attempt(self, rms_norm, hidden_states, weight, eps)


KNOWN = {("gemma4", "Gemma4RMSNorm"): Gemma4Norm}


def terms_of(module: Norm, x: Tensor) -> tuple[Tensor, float, float] | None:
    """The weight, the epsilon and the weight's offset, if one op can apply them to `x`."""
    weight: Any = module._parameters.get("weight")
    weight = getattr(module, "weight", None) if weight is None else weight
    if weight is None or (weight.dtype is not x.dtype and module.promotes):
        return None
    weight = weight if weight.dtype is x.dtype else weight.float()
    return weight, _eps_of(module), 1.0 if isinstance(module, GemmaNorm) else 0.0


def _eps_of(module: Any) -> float:
    return getattr(module, "eps" if isinstance(module, GemmaNorm) else "variance_epsilon")


def _normalised(module: Norm, x: Tensor) -> Tensor | None:
    if terms := terms_of(module, x):
        return attempt(module, rms_norm, x, terms[0], terms[1], weight_offset=terms[2])
    if not module.promotes:
        return leave(module, _NOT_A_ROW)
    out = attempt(module, rms_norm, x, None, _eps_of(module))
    return None if out is None else module.weight * out


def add_and_norm(module: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The norm of the sum, and the sum."""
    if is_bare(module, Norm) and is_plain_tensor(x) and is_plain_tensor(residual):
        alike = x.dtype is residual.dtype and x.shape == residual.shape
        if alike and (terms := terms_of(module, x)):
            both = offer(add_rms_norm, x, residual, terms[0], terms[1], weight_offset=terms[2])
            if both is not None:
                return both
    total = residual + x
    return module(total), total


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()
