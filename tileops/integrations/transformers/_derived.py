"""Recognise transformers' modules, and derive classes that run them on TileOPs.

Every model has its own copy of a few modules, and names say little: some norms add 1 to the weight,
and some experts clamp. So a class is recognised only if its code is that of a class we know.
"""

from functools import cache
from importlib import import_module
from typing import Any

from torch import nn
from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import (
    GptOssExperts,
    GptOssRMSNorm,
    GptOssTopKRouter,
)
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.mixtral.modeling_mixtral import MixtralExperts, MixtralTopKRouter
from transformers.models.phi3.modeling_phi3 import Phi3MLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter
from transformers.pytorch_utils import Conv1D

from tileops.integrations.transformers import _experts, _feed_forward, _gated_norms, _linear, _norms
from tileops.integrations.transformers._rewrite import Rewritten, rewritten_members
from tileops.integrations.transformers._style import Style

_METHODS = ("forward", "_norm", "_apply_gate")
# Only these very classes: a subclass, such as a quantised layer, has a purpose of its own.
_EXACT: dict[type, type[Style]] = {
    nn.Linear: _linear.Linear,
    Conv1D: _linear.Conv1D,
    nn.LayerNorm: _norms.LayerNorm,
    nn.RMSNorm: _norms.RMSNorm,
    **dict.fromkeys((nn.GELU, GELUActivation, GELUTanh, NewGELUActivation), _feed_forward.Gelu),
}
_LORA = "peft.tuners.lora.layer", "Linear"  # By name, since PEFT need not be installed.
_STYLES: dict[type, type[Style]] = {
    **_EXACT,
    LlamaRMSNorm: _norms.LlamaNorm,
    GptOssRMSNorm: _norms.GptOssNorm,
    Gemma2RMSNorm: _norms.GemmaNorm,
    LlamaMLP: _feed_forward.MLP,
    Phi3MLP: _feed_forward.JoinedMLP,
    MixtralExperts: _experts.Experts,
    MixtralTopKRouter: _experts.MixtralRouter,
    Qwen3MoeTopKRouter: _experts.QwenRouter,
    DeepseekV3TopkRouter: _experts.DeepSeekRouter,
    GptOssExperts: _experts.GptOssExperts,
    GptOssTopKRouter: _experts.GptOssRouter,
}
# By a part of the class's name. These models are slow to import, or look for their kernels'
# packages, so they are imported only when a model has such a module.
_IMPORTED_LATE: dict[str, Any] = {
    "NormGated": _gated_norms.KNOWN,
    "Experts": _experts.KNOWN,
    "Gemma4": _norms.KNOWN,
}


def derived_class(original: type) -> type[Style] | None:
    """None if its code is unknown, or if it is derived already."""
    return None if issubclass(original, Style) else _derive(original, original.forward)  # type: ignore


def rewritten_class(original: type) -> type[Rewritten] | None:
    """None if there is nothing to fuse in its `forward`, or if that has been done."""
    return None if issubclass(original, Rewritten) else _rewrite(original, original.forward)  # type: ignore


@cache
def _derive(original: type, forward: Any) -> type[Style] | None:
    if (original.__module__, original.__name__) == _LORA and forward.__module__ == _LORA[0]:
        return _subclass(original.__name__, _linear.LoraLinear, original, known_forward=forward)
    code = _code(original)
    for known, style in _STYLES.items():
        if code == _KNOWN_CODE[known] and (original is known or known not in _EXACT):
            name = original.__name__ if known in _EXACT else f"TileOPs{original.__name__}"
            return _subclass(name, style, original, known_forward=forward)
    name = original.__name__
    for table in (table for part, table in _IMPORTED_LATE.items() if part in name):
        for (model, known_name), style in table.items():
            module = import_module(f"transformers.models.{model}.modeling_{model}")
            if code == _original_code(getattr(module, known_name)):
                return _subclass(f"TileOPs{name}", style, original, known_forward=forward)
    return None


@cache
def _rewrite(original: type, forward: Any) -> type[Rewritten] | None:
    members = rewritten_members(original)
    return members and _subclass(original.__name__, Rewritten, original, **members)  # type: ignore


def _subclass(name: str, ours: type, original: type, **members: Any) -> Any:
    return type(name, (ours, original), {"original": original, "__reduce_ex__": _reduce, **members})


def _code(owner: type) -> list[tuple[Any, ...]]:
    """Of the methods and their decorators. All experts have the same decorator."""
    found: list[tuple[Any, ...]] = []
    for method in _METHODS:
        function = getattr(owner, method, None)
        while code := getattr(function, "__code__", None):
            found.append((method, code.co_code, code.co_consts, code.co_names, code.co_varnames))
            function = getattr(function, "__wrapped__", None)
    return found


def _original_code(known: Any) -> list[tuple[Any, ...]] | None:
    """None if another library has replaced the `forward` that we know."""
    package = known.__module__.partition(".")[0]
    is_own = getattr(known.forward, "__globals__", {}).get("__name__", "").startswith(f"{package}.")
    return _code(known) if is_own else None


_KNOWN_CODE = {known: _original_code(known) for known in _STYLES}


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle cannot find a derived class by name, so name its origin."""
    return _blank, (module.original,), module.__getstate__()


def _blank(original: type) -> Any:
    return object.__new__(derived_class(original) or rewritten_class(original) or original)
