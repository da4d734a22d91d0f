"""Let the host run ahead of the device, while a model generates on a static cache.

A compiled step takes the host about half as long as the device. They overlap only if the host reads
nothing that the step before has made: neither the mask's padding, nor whether every row has ended.
"""

from functools import wraps
from typing import Any

from torch import Tensor
from transformers import StaticCache
from transformers.generation.utils import DeferredStopCheck, GenerationMixin

from tileops.integrations.transformers._attention import IMPLEMENTATION
from tileops.integrations.transformers._describe import GENERATING
from tileops.layers._plain import has_hooks

_sample, _may_defer = GenerationMixin._sample, DeferredStopCheck.is_supported
_MASK_KEEPERS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def register() -> None:
    """Transformers has no hook for these. Other models get what they did."""
    GenerationMixin._sample = _sample_running_ahead
    DeferredStopCheck.is_supported = staticmethod(_may_defer_on_cuda)


@wraps(_sample)
def _sample_running_ahead(model: Any, input_ids: Tensor, *args: Any, **given: Any) -> Any:
    cache = next((value for value in given.values() if isinstance(value, StaticCache)), None)
    ours = model.config.get_text_config()._attn_implementation == IMPLEMENTATION
    if cache is None or not ours or args or _runs_users_code(model, given):
        return _sample(model, input_ids, *args, **given)
    covered = bool(cache.get_seq_length() < input_ids.shape[1])
    mask = given.get("attention_mask")
    GENERATING.only_left_padded = covered and _stays_left_padded(model, input_ids, mask)
    # A dropped step would have drawn random numbers, or kept other ranks waiting.
    GENERATING.may_overshoot = not (
        given["generation_config"].do_sample or given.get("synced_gpus")
    )
    try:
        return _sample(model, input_ids, *args, **given)
    finally:
        GENERATING.only_left_padded = GENERATING.may_overshoot = False


def _stays_left_padded(model: Any, input_ids: Tensor, mask: Tensor | None) -> bool:
    """Transformers' own methods only add a column of ones at each step."""
    for name in _MASK_KEEPERS:
        if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
            return False
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape:
        return False
    return bool(((mask[:, 1:] != 0) >= (mask[:, :-1] != 0)).all())


def _runs_users_code(model: Any, given: dict[str, Any]) -> bool:
    """That might change the mask, or notice an extra step."""
    helpers = (*given["logits_processor"], *given["stopping_criteria"])
    own = all(type(helper).__module__.startswith("transformers.") for helper in helpers)
    return not own or any(map(has_hooks, model.modules()))


@wraps(_may_defer)
def _may_defer_on_cuda(
    device: Any, cache: Any, cache_is_returned: bool, is_assistant: bool, **more: Any
) -> bool:
    """Later releases than 5.17 do so by themselves, for any compiled model."""
    dropped = not (cache_is_returned or is_assistant)
    if GENERATING.may_overshoot and device.type == "cuda" and dropped:
        return True
    return _may_defer(device, cache, cache_is_returned, is_assistant=is_assistant, **more)
