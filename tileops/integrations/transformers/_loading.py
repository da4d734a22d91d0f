"""Make `"tileops"` a name that works wherever transformers takes an attention implementation."""

from functools import wraps
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tileops.integrations.transformers import _batching, _generation
from tileops.integrations.transformers._attention import IMPLEMENTATION, attend
from tileops.integrations.transformers._describe import describe_mask
from tileops.integrations.transformers._fallback import Policy
from tileops.integrations.transformers._own_attention import model_obstacle

# Transformers has no hook for this question, so its method is wrapped. For any other name it does
# what it did.
_choose = PreTrainedModel.get_correct_attn_implementation


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    PreTrainedModel.get_correct_attn_implementation = _choose_if_supported
    _batching.register()
    _generation.register()


@wraps(_choose)
def _choose_if_supported(
    model: Any, requested_attention: str | None, *args: Any, **kwargs: Any
) -> str:
    """Transformers asks whether a model supports its own names, but takes ours on trust."""
    if requested_attention == IMPLEMENTATION and (reason := model_obstacle(type(model), True)):
        Policy().warn(f"{type(model).__name__}: {reason}")
        requested_attention = None
    return _choose(model, requested_attention, *args, **kwargs)
