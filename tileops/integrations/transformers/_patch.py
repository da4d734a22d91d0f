"""Move a model's modules to TileOPs, and say which have moved."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from tileops import layers
from tileops.integrations.transformers._attention import IMPLEMENTATION
from tileops.integrations.transformers._derived import derived_class
from tileops.integrations.transformers._style import Style

Model = TypeVar("Model", bound=nn.Module)

_LAYERS: dict[type, type] = {
    nn.Linear: layers.Linear,
    nn.RMSNorm: layers.RMSNorm,
    nn.LayerNorm: layers.LayerNorm,
}
_OPS = {
    layers.Linear: "gemm",
    layers.FP8Linear: "gemm_fp8",
    layers.Int4Linear: "gemm_int4",
    layers.RMSNorm: "rms_norm",
    layers.LayerNorm: "layer_norm",
}


@dataclass(frozen=True)
class Report:
    """By module name. A model's attention is one entry, under the name `"attention"`."""

    replaced: Mapping[str, str]
    """The op that each module runs on."""
    left: Mapping[str, str]
    """Why each other attention, matrix product, norm or MLP stays in PyTorch."""

    def __str__(self) -> str:
        modules = Counter(self.replaced.values())
        parts = [op if op == "attention" else f"{n} {op} modules" for op, n in modules.items()]
        lines = [f"on TileOPs: {', '.join(parts) or 'nothing'}"]
        lines += [f"left in PyTorch ({n}): {why}" for why, n in Counter(self.left.values()).items()]
        return "\n".join(lines)


def patch(model: Model) -> Model:
    """Move a model's attention, linear layers, norms, MLPs and experts to TileOPs, and return it.

    It works in place. Parameters, tied weights, hooks and the state dict stay as they are. A module
    that TileOPs cannot serve exactly is left alone; `report` lists those, and experts also warn.
    """
    _check_model(model)
    for module in model.modules():
        replacement = _replacement(module)
        if replacement is not None and _obstacle(module, replacement) is None:
            module.__class__ = replacement
    if _attention_obstacle(model) is None:
        pretrained: Any = model
        pretrained.set_attn_implementation(IMPLEMENTATION)
    left = report(model).left
    for why in dict.fromkeys(left[name] for name in left if name.endswith(".experts")):
        warnings.warn(f"TileOPs left experts in PyTorch: {why}", stacklevel=2)
    return model


def report(model: nn.Module) -> Report:
    """Say which parts of a model run on TileOPs, and why the others do not."""
    _check_model(model)
    replaced, left = {}, {}
    pretrained: Any = model
    if pretrained.config._attn_implementation == IMPLEMENTATION:
        replaced["attention"] = "attention"
    else:
        left["attention"] = _attention_obstacle(model) or "attention is not patched"
    for name, module in model.named_modules():
        kind = type(module).__name__
        if op := _op(module):
            replaced[name] = op
        elif (replacement := _replacement(module)) is not None:
            left[name] = f"{kind} {_obstacle(module, replacement) or 'is not patched'}"
        elif isinstance(module, GptOssExperts):
            left[name] = f"{kind} has biases and a clamped activation, which `moe` lacks"
        elif "Norm" in kind or isinstance(module, nn.Linear) or _owns_matrix(module):
            left[name] = f"{kind} has a forward that TileOPs does not know"
    return Report(replaced, left)


def _check_model(model: object) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers PreTrainedModel, got {type(model).__name__}; "
            "patch a model before wrapping it"
        )


def _op(module: nn.Module) -> str | None:
    if isinstance(module, Style):
        return module.op
    return next((op for ours, op in _OPS.items() if isinstance(module, ours)), None)


def _replacement(module: nn.Module) -> type | None:
    kind: type = type(module)
    return _LAYERS.get(kind) or derived_class(kind)


def _obstacle(module: nn.Module, replacement: type) -> str | None:
    if "forward" in vars(module):
        return "has had its forward replaced, as by offloading or use_kernels"
    for name in ("weight", "gate_up_proj"):
        weight = getattr(module, name, None)
        if weight is not None and type(weight) is not nn.Parameter:
            return f"has a weight of type {type(weight).__name__}"
    return replacement.obstacle(module) if issubclass(replacement, Style) else None


def _attention_obstacle(model: nn.Module) -> str | None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            # A model that supports no fused attention does something of its own in eager's.
            fused = part._supports_sdpa or part._supports_flash_attn or part._supports_flex_attn
            if not (fused and part._can_set_attn_implementation()):
                return f"{type(part).__name__} has attention code of its own"
    return None


def _owns_matrix(module: nn.Module) -> bool:
    matrices = any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    return matrices and not isinstance(module, nn.Embedding)
