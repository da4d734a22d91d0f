"""`attn_implementation="tileops"`, for any model that transformers can load."""

from functools import wraps
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tileops.integrations.transformers._attention import IMPLEMENTATION, attend
from tileops.integrations.transformers._describe import describe_mask
from tileops.integrations.transformers._fallback import Policy
from tileops.integrations.transformers._own_attention import model_obstacle


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, attend)
    AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    choose = PreTrainedModel.get_correct_attn_implementation

    # Transformers asks a model whether it supports its own implementations, but takes any
    # registered name on trust, and has no hook for that question.
    @wraps(choose)
    def choose_if_supported(
        model: Any, requested_attention: str | None, *args: Any, **kwargs: Any
    ) -> str:
        if requested_attention == IMPLEMENTATION and (reason := model_obstacle(type(model), True)):
            Policy().warn(f"{type(model).__name__}: {reason}")
            requested_attention = None
        return choose(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = choose_if_supported
