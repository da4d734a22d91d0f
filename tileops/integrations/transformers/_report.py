"""Say which parts of a model run on TileOPs, and why the others do not."""

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from tileops import layers
from tileops.integrations.transformers import _experts
from tileops.integrations.transformers._attention import BATCHING, IMPLEMENTATION
from tileops.integrations.transformers._derived import derived_class, rewritten_class
from tileops.integrations.transformers._fallback import LEFT, describe, subclass_obstacle
from tileops.integrations.transformers._feed_forward import DenseMLP, Gelu
from tileops.integrations.transformers._loss import CausalLoss, has_known_loss
from tileops.integrations.transformers._own_attention import attention_method, model_obstacle
from tileops.integrations.transformers._recurrent_lines import is_recurrent
from tileops.integrations.transformers._rewrite import Rewritten
from tileops.integrations.transformers._rotation import ROTATION_PART
from tileops.integrations.transformers._style import REPLACED_FORWARD, Style
from tileops.layers._moe import Experts
from tileops.layers._packed_experts import PackedExperts
from tileops_core.specs.attention.rules import check_head_size

NOT_PATCHED = "it is not patched"
PARTS = _ROTATION, *_LOSSES = "rope_qk", "cross_entropy", "linear_cross_entropy"
"""The ops for work that no module owns. Leaving that to PyTorch gives no warning or error."""
_RECURRENCE = "its recurrence or convolution is the model's own"
_OPS = {
    layers.Linear: "gemm",
    layers.FP8Linear: "gemm_fp8",
    layers.Int4Linear: "gemm_int4",
    Experts: "moe",
    PackedExperts: "moe",
    layers.RMSNorm: "rms_norm",
    layers.LayerNorm: "layer_norm",
}
_RECURRENT_NAMES = (
    "DeltaNet",
    "Mixer",
    "Rglru",
    "LinearAttention",
    "DeltaAttention",
    "LightningAttention",
)


@dataclass(frozen=True)
class Report:
    """By module name. Attention is one entry, `"attention"`, beside any layers that differ."""

    replaced: Mapping[str, str]
    """The op that each module runs on."""
    left: Mapping[str, str]
    """Why each other part runs in PyTorch, or has done so at some call."""

    def __str__(self) -> str:
        modules = Counter(self.replaced.values())
        parts = [op if op == "attention" else f"{n} {op} modules" for op, n in modules.items()]
        lines = [f"on TileOPs: {', '.join(parts) or 'nothing'}"]
        lines += [f"left in PyTorch ({n}): {why}" for why, n in Counter(self.left.values()).items()]
        return "\n".join(lines)


class Finding(NamedTuple):
    name: str
    module: nn.Module
    op: str | None
    reason: str | None
    """Why it is in PyTorch, or None if it runs on `op`."""


def report(model: nn.Module) -> Report:
    """Say which parts of a model run on TileOPs, and why the others do not.

    Some reasons, such as a dtype that the backend lacks, show only once the model has run.
    """
    found = [f._replace(reason=f.reason or vars(f.module).get(LEFT)) for f in findings(model)]
    attentions = [f for f in found if f.op == "attention"]
    others = [f for f in found if f.op != "attention"]
    replaced, left = {}, {}
    if any(f.reason is None for f in attentions):
        replaced["attention"] = "attention"
        others = [f for f in found if f.op != "attention" or f.reason]
    elif attentions:
        reasons = dict.fromkeys(describe(f.module, str(f.reason)) for f in attentions)
        left["attention"] = "; ".join(reasons)
    for name, module, op, reason in others:
        if reason is None:
            replaced[name] = str(op)
        else:
            left[name] = describe(module, reason)
    return Report(replaced, left)


def findings(model: nn.Module) -> Iterator[Finding]:
    """What shows without a call, for each module that is more than elementwise or a look-up."""
    movable = set(movable_modules(model))
    for name, module, owner in modules_and_owners(model):
        if module not in movable:
            continue
        kind = rewritten_class(type(module)) or type(module)
        if op := getattr(kind, "own_op", None):
            reason = None if isinstance(module, Rewritten) else NOT_PATCHED
            reason = (
                REPLACED_FORWARD if is_recurrent(kind) and "forward" in vars(module) else reason
            )
            yield Finding(name, module, op, reason)
            if is_recurrent(kind):
                movable.discard(convolution := module.get_submodule("conv1d"))
                yield Finding(f"{name}.conv1d", convolution, "causal_conv1d", reason)
        elif _is_attention(module):
            reason = attention_obstacle(module, owner) or _call_obstacle(module)
            config = getattr(module, "config", None)
            if getattr(config, "_attn_implementation", None) not in (IMPLEMENTATION, BATCHING):
                reason = reason or NOT_PATCHED
            yield Finding(name, module, "attention", reason)
        elif isinstance(module, Style):
            yield Finding(name, module, module.op, _obstacle(module))
        elif op := next((op for ours, op in _OPS.items() if isinstance(module, ours)), None):
            yield Finding(name, module, op, None)
        elif style := derived_class(type(module)):
            yield Finding(name, module, style.op, _obstacle(module, style) or NOT_PATCHED)
        elif "Rotary" in type(module).__name__ and next(module.children(), None) is None:
            yield Finding(name, module, _ROTATION, _rotation_obstacle(owner or model))
        elif reason := _unknown(module):
            yield Finding(name, module, None, reason)
    outermost = next(x for x in model.modules() if isinstance(x, PreTrainedModel))
    if outermost.base_model is not outermost:
        op = _LOSSES[isinstance(outermost, Rewritten)]
        yield Finding("loss", outermost, op, _loss_obstacle(outermost))


def movable_modules(model: nn.Module) -> list[nn.Module]:
    """All but the activations that a gated MLP applies itself."""
    kinds = {module: derived_class(type(module)) or type(module) for module in model.modules()}
    gated = (
        module for module, kind in kinds.items() if issubclass(kind, DenseMLP | _experts.Experts)
    )
    fused = {child for module in gated for child in module.children()}
    return [m for m, kind in kinds.items() if not (issubclass(kind, Gelu) and m in fused)]


def _rotation_obstacle(model: nn.Module) -> str | None:
    attentions = [module for module in model.modules() if _is_attention(module)]
    turning = [m for m in attentions if any("rot" in n or "rope" in n for n in _names_in(m))]
    kinds = [rewritten_class(type(module)) or type(module) for module in turning]
    if not (kinds and all(getattr(kind, "known_rotation", None) for kind in kinds)):
        return "TileOPs does not know its rotation"
    parts = [vars(module).get(ROTATION_PART) for module in turning]
    return next(
        filter(None, (vars(part).get(LEFT) if part else NOT_PATCHED for part in parts)), None
    )


def _names_in(module: nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code.co_names if code else ()


def _loss_obstacle(model: Any) -> str | None:
    if not has_known_loss(model):
        return "TileOPs does not know its loss"
    loss = getattr(model, "_loss_function", None)
    return vars(loss).get(LEFT) if isinstance(loss, CausalLoss) else NOT_PATCHED


def modules_and_owners(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module, with the innermost transformers model around it, if any."""
    holds_one = isinstance(model, nn.Module) and any(
        isinstance(module, PreTrainedModel) for module in model.modules()
    )
    if not holds_one:
        raise TypeError(
            f"model must be or hold a transformers PreTrainedModel, got {type(model).__name__}"
        )
    owners: dict[str, Any] = {}
    for name, module in model.named_modules():
        inherited = owners.get(name.rpartition(".")[0])
        owners[name] = module if isinstance(module, PreTrainedModel) else inherited
        yield name, module, owners[name]


def attention_obstacle(module: nn.Module, owner: Any) -> str | None:
    """Why an attention module's configuration must keep the implementation that it has."""
    config = getattr(module, "config", None)
    if owner is None or config is None or attention_method(type(module)) is None:
        return "it has attention code of its own"
    name = config._attn_implementation
    if name in (IMPLEMENTATION, BATCHING):
        return None
    if name not in (None, "eager", "sdpa", "flex_attention") and "flash" not in name:
        return f"it uses the attention implementation {name!r}, which TileOPs does not know"
    if getattr(config, "output_attentions", False):
        return "its configuration asks for the attention weights"
    return model_obstacle(type(owner))


def _call_obstacle(module: nn.Module) -> str | None:
    """What would stop every call: the heads' size."""
    try:
        if isinstance(size := getattr(module, "head_dim", None), int):
            check_head_size("q's", size, step=1)
    except ValueError as error:
        return f"attention: {error}"
    return None


def _is_attention(module: nn.Module) -> bool:
    if attention_method(type(module)) is not None:
        return True
    # Of those with code of their own, the innermost: models wrap it with a norm or an output.
    name = type(module).__name__
    named = name.endswith(("Attention", "Attention2")) and not name.endswith(_RECURRENT_NAMES)
    return named and not any(_is_attention(child) for child in module.children())


def _obstacle(module: nn.Module, style: type[Style] | None = None) -> str | None:
    kind: Any = style or type(module)
    if "forward" in vars(module) or kind.original.forward is not kind.known_forward:
        return REPLACED_FORWARD
    reasons = map(subclass_obstacle, module.parameters(recurse=False))
    return next(filter(None, reasons), None) or kind.obstacle(module)


def _unknown(module: nn.Module) -> str | None:
    kind = type(module).__name__
    weights = list(module.parameters(recurse=False))
    is_leaf = next(module.children(), None) is None
    if kind.endswith(_RECURRENT_NAMES):
        return _RECURRENCE
    is_norm = "Norm" in kind and (is_leaf or bool(weights))
    has_matrix = any(weight.dim() > 1 for weight in weights)
    if isinstance(module, nn.Embedding | nn.ParameterDict | nn.ParameterList):
        return None
    if is_norm or has_matrix or isinstance(module, nn.Linear):
        return "it has a forward that TileOPs does not know"
    return None
