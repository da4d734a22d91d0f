"""Make `"tileops"` a name that works wherever transformers takes an attention implementation."""

from functools import wraps
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from tileops.integrations.transformers._attention import IMPLEMENTATION, attend
from tileops.integrations.transformers._describe import describe_mask
from tileops.integrations.transformers._fallback import Policy, leave
from tileops.integrations.transformers._own_attention import attention_method, model_obstacle

# Transformers has no hook for either question, so its methods are wrapped. For any other name
# they do what they did.
_choose = PreTrainedModel.get_correct_attn_implementation
_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    PreTrainedModel.get_correct_attn_implementation = _choose_if_supported
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch_for_continuous_batching


@wraps(_choose)
def _choose_if_supported(
    model: Any, requested_attention: str | None, *args: Any, **kwargs: Any
) -> str:
    """Transformers asks whether a model supports its own names, but takes ours on trust."""
    if requested_attention == IMPLEMENTATION and (reason := model_obstacle(type(model), True)):
        Policy().warn(f"{type(model).__name__}: {reason}")
        requested_attention = None
    return _choose(model, requested_attention, *args, **kwargs)


@wraps(_switch)
def _switch_for_continuous_batching(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """It takes only its own names. When it stops, it sets the name that it has noted."""
    if model.config._attn_implementation != IMPLEMENTATION:
        return _switch(manager, model, *args, **kwargs)
    for module in model.modules():
        if attention_method(type(module)):
            leave(module, "continuous batching has a paged cache of its own")
    model.set_attn_implementation(_choose(model, None))
    _switch(manager, model, *args, **kwargs)
    manager._original_attn_impl = IMPLEMENTATION
