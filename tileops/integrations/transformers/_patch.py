"""Move a model's modules to TileOPs."""

from functools import partial
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from tileops.integrations.transformers._attention import BATCHING, IMPLEMENTATION
from tileops.integrations.transformers._derived import derived_class, rewritten_class
from tileops.integrations.transformers._fallback import POLICY, Part, Policy, describe, strict_error
from tileops.integrations.transformers._forecast import foresee
from tileops.integrations.transformers._loss import CausalLoss, has_known_loss
from tileops.integrations.transformers._own_attention import PREVIOUS, attention_method
from tileops.integrations.transformers._recurrent_lines import (
    all_keep_sequences_apart,
    guard_packing,
    is_recurrent,
)
from tileops.integrations.transformers._report import (
    NOT_PATCHED,
    PARTS,
    attention_obstacle,
    findings,
    modules_and_owners,
    movable_modules,
)
from tileops.integrations.transformers._rewrite import Rewritten
from tileops.integrations.transformers._rotation import ROTATION_PART
from tileops.integrations.transformers._style import Style

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, strict: bool = False, fused_loss: bool = False) -> Model:
    """Move a model's layers, LoRA adapters, rotation and loss to TileOPs, and return the model.

    It works in place. Parameters, tied weights, hooks and the state dict stay as they are. A module
    or a call that TileOPs cannot serve exactly runs on the model's own code, warns once, and is
    listed by `report`.

    Args:
        model: a transformers model, or any module that holds one, such as a PEFT model.
        strict: raise `UnsupportedError` instead, here or at the call. If it raises here, the model
            is unchanged.
        fused_loss: in training mode with labels, take the loss by `linear_cross_entropy`. That
            saves the logits' memory, and the output's `logits` is None.
    """
    _move(model, fused_loss, strict)
    foresee(model, partial(_move, quiet=True))
    return model


def _move(model: Model, fused_loss: bool, strict: bool = False, quiet: bool = False) -> Model:
    found = (
        f for f in findings(model) if f.reason not in (None, NOT_PATCHED) and f.op not in PARTS
    )
    reasons = list(dict.fromkeys(describe(f.module, str(f.reason)) for f in found))
    if strict and reasons:
        raise strict_error("; ".join(reasons))

    earlier = filter(None, (vars(module).get(POLICY) for module in model.modules()))
    policy = Policy(strict, {reason for each in earlier for reason in each.warned}, quiet)
    for module in movable_modules(model):
        if isinstance(module, PreTrainedModel):
            _move_loss(module, fused_loss)
        elif kind := derived_class(type(module)) or rewritten_class(type(module)):
            module.__class__ = kind
        if getattr(module, "known_rotation", None):
            vars(module)[ROTATION_PART] = Part()
        if (
            isinstance(module, Style)
            or attention_method(type(module))
            or getattr(module, "own_op", None)
        ):
            vars(module)[POLICY] = policy
        if is_recurrent(type(module)):
            vars(module.conv1d)[POLICY] = policy
    policy.recurrences_pack = all_keep_sequences_apart(model)
    guard_packing(model)
    _switch_attention(model)
    for reason in reasons:
        policy.warn(reason, stacklevel=3)
    return model


def _move_loss(model: Any, fused: bool) -> None:
    if not has_known_loss(model):
        return
    model.loss_function = CausalLoss()
    if fused:
        model.__class__ = rewritten_class(type(model)) or type(model)
    elif Rewritten in type(model).__bases__:
        model.__class__ = model.original


def _switch_attention(model: nn.Module) -> None:
    """A configuration's modules share its masks, so it is switched for all of them or for none."""
    users: list[Any] = []
    blocked = set()
    for _, module, owner in modules_and_owners(model):
        if attention_method(type(module)) and hasattr(module, "config"):
            users.append(module)
            batching = users[-1].config._attn_implementation == BATCHING
            if batching or attention_obstacle(module, owner):
                blocked.add(id(module.config))
    users = [module for module in users if id(module.config) not in blocked]
    for module in users:
        name = module.config._attn_implementation or "eager"
        if name in ("eager", "sdpa"):
            vars(module)[PREVIOUS] = name
        elif "flash" in name:
            vars(module)[PREVIOUS] = "flash"
    for module in users:
        # Setting `_attn_implementation` would reach the sub-configurations too.
        module.config._attn_implementation_internal = IMPLEMENTATION
