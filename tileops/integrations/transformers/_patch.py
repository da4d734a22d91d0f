"""Move a model's modules to TileOPs, and say which have moved."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from tileops import layers
from tileops.integrations.transformers._attention import IMPLEMENTATION
from tileops.integrations.transformers._norms import PatchedNorm, patched_norm_class

Model = TypeVar("Model", bound=nn.Module)

_LAYERS: dict[type, type] = {nn.Linear: layers.Linear, nn.RMSNorm: layers.RMSNorm}
_OPS = ((layers.Linear, "gemm"), (layers.RMSNorm, "rms_norm"), (PatchedNorm, "rms_norm"))


@dataclass(frozen=True)
class Report:
    """By module name. A model's attention is one entry, under the name `"attention"`."""

    replaced: Mapping[str, str]
    """The op that each module runs on."""
    left: Mapping[str, str]
    """Why each other attention, matrix product or norm stays in PyTorch."""

    def __str__(self) -> str:
        modules = Counter(self.replaced.values())
        parts = [op if op == "attention" else f"{n} {op} modules" for op, n in modules.items()]
        lines = [f"on TileOPs: {', '.join(parts) or 'nothing'}"]
        lines += [f"left in PyTorch ({n}): {why}" for why, n in Counter(self.left.values()).items()]
        return "\n".join(lines)


def patch(model: Model) -> Model:
    """Move a model's attention, linear layers and RMS norms to TileOPs, in place, and return it.

    Parameters, tied weights, hooks and the state dict stay as they are. A module that TileOPs
    cannot serve exactly is left alone; `report` lists those.
    """
    _check_model(model)
    for module in model.modules():
        replacement = _replacement(module)
        if replacement is not None and _obstacle(module) is None:
            module.__class__ = replacement
    if _attention_obstacle(model) is None:
        pretrained: Any = model
        pretrained.set_attn_implementation(IMPLEMENTATION)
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
        if op := next((op for ours, op in _OPS if isinstance(module, ours)), None):
            replaced[name] = op
        elif _replacement(module) is not None:
            left[name] = f"{kind} {_obstacle(module) or 'is not patched'}"
        elif "Norm" in kind or isinstance(module, nn.Linear) or _owns_matrix(module):
            left[name] = f"{kind} has a forward that TileOPs does not know"
    return Report(replaced, left)


def _check_model(model: object) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers PreTrainedModel, got {type(model).__name__}; "
            "patch a model before wrapping it"
        )


def _replacement(module: nn.Module) -> type | None:
    kind: type = type(module)
    return _LAYERS.get(kind) or patched_norm_class(kind)


def _obstacle(module: nn.Module) -> str | None:
    weight = getattr(module, "weight", None)
    if "forward" in vars(module):
        return "has had its forward replaced, as by offloading"
    if weight is not None and type(weight) is not nn.Parameter:
        return f"has a weight of type {type(weight).__name__}"
    if type(module) not in _LAYERS and (weight is None or weight.dim() != 1):
        return "has no weight of one dimension"
    return None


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
