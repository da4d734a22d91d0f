"""Move a model's modules to TileOPs."""

from typing import Any, TypeVar

from torch import nn

from tileops.integrations.transformers._attention import BATCHING, IMPLEMENTATION
from tileops.integrations.transformers._derived import derived_class
from tileops.integrations.transformers._fallback import POLICY, Policy, describe, strict_error
from tileops.integrations.transformers._own_attention import PREVIOUS, attention_method
from tileops.integrations.transformers._report import (
    LOSS,
    NOT_PATCHED,
    ROTATION,
    attention_obstacle,
    findings,
    modules_and_owners,
)
from tileops.integrations.transformers._style import Style

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, strict: bool = False) -> Model:
    """Move a model's attention, linear layers, norms, MLPs and experts to TileOPs, and return it.

    It works in place. Parameters, tied weights, hooks and the state dict stay as they are. A module
    or a call that TileOPs cannot serve exactly runs on the model's own code, warns once, and is
    listed by `report`.

    Args:
        model: a transformers model, or any module that holds one, such as a PEFT model.
        strict: raise `UnsupportedError` instead, here or at the call. If it raises here, the model
            is unchanged.
    """
    expected = (None, NOT_PATCHED, ROTATION, LOSS)
    found = (f for f in findings(model) if f.reason not in expected)
    reasons = list(dict.fromkeys(describe(f.module, str(f.reason)) for f in found))
    if strict and reasons:
        raise strict_error("; ".join(reasons))

    earlier = filter(None, (vars(module).get(POLICY) for module in model.modules()))
    policy = Policy(strict, {reason for each in earlier for reason in each.warned})
    for module in model.modules():
        if style := derived_class(type(module)):
            module.__class__ = style
        if isinstance(module, Style) or attention_method(type(module)):
            vars(module)[POLICY] = policy
    _switch_attention(model)
    for reason in reasons:
        policy.warn(reason)
    return model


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
