"""Recognise transformers' modules, and derive classes that run them on TileOPs.

Every model has its own copy of a few modules, and names say little: some norms add 1 to the weight,
and some experts clamp. So a class is recognised only if its code is that of a class we know.
"""

from functools import cache
from typing import Any

from torch import nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.mixtral.modeling_mixtral import MixtralExperts, MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from tileops.integrations.transformers import _feed_forward, _norms
from tileops.integrations.transformers._style import Style

_METHODS = ("forward", "_norm", "_apply_gate")
_STYLES: dict[type, type[Style]] = {
    LlamaRMSNorm: _norms.LlamaNorm,
    GptOssRMSNorm: _norms.GptOssNorm,
    Gemma2RMSNorm: _norms.GemmaNorm,
    LlamaMLP: _feed_forward.MLP,
    MixtralExperts: _feed_forward.Experts,
    MixtralTopKRouter: _feed_forward.MixtralRouter,
    Qwen3MoeTopKRouter: _feed_forward.QwenRouter,
    DeepseekV3TopkRouter: _feed_forward.DeepSeekRouter,
}


@cache
def derived_class(original: type) -> type[Style] | None:
    for known, style in _STYLES.items():
        if all(_code(original, name) == _code(known, name) for name in _METHODS):
            return type(
                f"TileOPs{original.__name__}", (style, original), {"__reduce_ex__": _reduce}
            )
    return None


def _code(owner: type, method: str) -> list[tuple[Any, ...]]:
    """The method's and its decorators'. All experts have the same decorator."""
    found, function = [], getattr(owner, method, None)
    while code := getattr(function, "__code__", None):
        found.append((code.co_code, code.co_consts, code.co_names, code.co_varnames))
        function = getattr(function, "__wrapped__", None)
    return found


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Pickle cannot find a derived class by name, so name its origin."""
    return _blank, (type(module).__bases__[1],), module.__getstate__()


def _blank(original: type) -> Any:
    return object.__new__(derived_class(original) or original)
