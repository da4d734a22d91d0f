"""Recognise transformers' RMS norms, and derive classes that run them on `rms_norm`.

Every model has its own copy of a few norms, and names say little: some add 1 to the weight, and
some take a gate. So a class is recognised only if its code is that of a norm we know.
"""

from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tileops.functional import rms_norm


class PatchedNorm(nn.Module):
    """Goes in front of the model's own class, so `isinstance` keeps its answers."""

    weight: Tensor
    eps: float
    variance_epsilon: float

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a derived class by name, so name its origin.
        return _blank, (type(self).__bases__[1],), self.__getstate__()


class _LlamaStyle(PatchedNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype is hidden_states.dtype:
            return rms_norm(hidden_states, weight, self.variance_epsilon)
        return weight * rms_norm(hidden_states, None, self.variance_epsilon)  # Promotes, as Llama.


class _GptOssStyle(PatchedNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, _usable(self.weight, hidden_states), self.variance_epsilon)


class _GemmaStyle(PatchedNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, _usable(self.weight, x), self.eps, weight_offset=1.0)


_STYLES = {LlamaRMSNorm: _LlamaStyle, GptOssRMSNorm: _GptOssStyle, Gemma2RMSNorm: _GemmaStyle}


@cache
def patched_norm_class(original: type) -> type | None:
    for known, style in _STYLES.items():
        if all(_code(original, name) == _code(known, name) for name in ("forward", "_norm")):
            return type(f"TileOPs{original.__name__}", (style, original), {})
    return None


def _code(owner: type, method: str) -> tuple[Any, ...] | None:
    code = getattr(getattr(owner, method, None), "__code__", None)
    return code and (code.co_code, code.co_consts, code.co_names, code.co_varnames)


def _usable(weight: Tensor, x: Tensor) -> Tensor:
    return weight if weight.dtype is x.dtype else weight.float()


def _blank(original: type) -> Any:
    return object.__new__(patched_norm_class(original) or original)
