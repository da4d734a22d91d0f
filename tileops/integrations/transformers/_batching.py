"""Serve transformers' continuous batching, which keeps its own scheduler and its own paged cache.

It builds no masks, and uses graphs and block tables, only for an implementation with "flash" in its
name. So a model carries such a name for as long as a manager runs it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.generation.continuous_batching import ContinuousBatchingManager, initialization

from tileops.functional import attention, attention_varlen, write_cache_
from tileops.integrations.transformers._attention import BATCHING, IMPLEMENTATION, attend, takes
from tileops.integrations.transformers._describe import describe_mask
from tileops.integrations.transformers._fallback import leave, strict_error
from tileops.integrations.transformers._own_attention import attention_method, unserved_keywords
from tileops.integrations.transformers._support import obstacle
from tileops_core.plan import is_capturing

_switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
# In 5.17, a name that has a mask function would get a mask for each of the manager's steps.
_MASKS_KNOW_PAGES = hasattr(masking_utils, "PagedAttentionCache")
_warm_up = ContinuousBatchingManager.warmup
_step = threading.local()


def register() -> None:
    """Transformers has no hook for these questions. For other names, its answers stand."""
    AttentionInterface.register(BATCHING, attend_to_pages)
    if _MASKS_KNOW_PAGES:
        AttentionMaskInterface.register(BATCHING, describe_mask)
    ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch_for_batching
    ContinuousBatchingManager.warmup = _warm_up_quickly
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        if hasattr(initialization, name):  # The second is transformers 5.17's.
            setattr(initialization, name, _keeping_block_tables(getattr(initialization, name)))


@wraps(_switch)
def _switch_for_batching(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """When the manager stops, it sets the name that it has noted."""
    text = model.config.get_text_config()
    if text._attn_implementation not in (IMPLEMENTATION, BATCHING):
        return _switch(manager, model, *args, **kwargs)
    if reason := _obstacle(model, text):
        for module in model.modules():
            if attention_method(type(module)):
                leave(module, reason)
        model.set_attn_implementation(model.get_correct_attn_implementation(None))
        _switch(manager, model, *args, **kwargs)
    else:
        text._attn_implementation_internal = BATCHING
    manager._original_attn_impl = IMPLEMENTATION


@wraps(_warm_up)
def _warm_up_quickly(manager: Any) -> None:
    """Before capturing, it runs a prompt that may be as long as the whole cache, and drops the
    result. That needs attention's memory, but not its many seconds of work."""
    _step.warming_up = True
    try:
        _warm_up(manager)
    finally:
        _step.warming_up = False


def _obstacle(model: Any, text: Any) -> str | None:
    """It must be known now, since the model's own code could not take over in the middle."""
    if not model._supports_flash_attn:
        return "continuous batching needs a mask for this model"
    size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    q = torch.empty(1, 1, size, dtype=model.dtype, device=model.device)
    cu = torch.zeros(2, dtype=torch.int32, device=model.device)
    ask = partial(obstacle, attention_varlen, (q, q, q, cu, cu, 1, 1), {})
    # The manager warms up on this thread, and then runs on one that has the process's backend.
    with ThreadPoolExecutor(1) as another:
        return ask() or another.submit(ask).result()


def _keeping_block_tables(ensure: Callable[..., None]) -> Callable[..., None]:
    @wraps(ensure)
    def wrapper(config: Any, *args: Any, **kwargs: Any) -> None:
        ours = config._attn_implementation == BATCHING and not getattr(config, "kv_lora_rank", None)
        if not ours or any(_window(config, layer) for layer in range(config.num_hidden_layers)):
            ensure(config, *args, **kwargs)

    return wrapper


def _window(config: Any, layer: int) -> tuple[int, int] | None:
    """By the rule that the cache keeps its keys by."""
    size, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    return (size - 1, 0) if size and (not kinds or kinds[layer] == "sliding_attention") else None


@torch.compiler.disable
def attend_to_pages(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **given: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes `[1, H, T, D]` and returns `[1, T, H, Dv]`."""
    if "write_index" not in given:  # The manager makes ordinary calls to size its cache.
        if not _MASKS_KNOW_PAGES:
            raise RuntimeError("a continuous batching manager is running this model; stop it first")
        return attend(module, query, key, value, attention_mask, **given)
    for name in unserved_keywords(type(module)):
        if isinstance(given.get(name), Tensor):
            raise strict_error(f"continuous batching for {type(module).__name__}: {takes(name)}")
    window = _window(module.config, module.layer_idx)
    if "max_seqlen_q" in given:
        key, value = _update_as_in_5_17(module, key, value, window is not None, given)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    options: dict[str, Any] = {"scale": given.get("scaling"), "softcap": given.get("softcap")}
    options |= {"sinks": given.get("s_aux"), "causal": True, "window": window}
    cu_q, cu_k, table = given["cu_seq_lens_q"], given["cu_seq_lens_k"], given.get("block_table")
    if table is None:  # The cache has gathered each sequence's keys.
        if getattr(_step, "warming_up", False) and not is_capturing(q.device):
            cu_q = torch.zeros_like(cu_q)
        return attention_varlen(q, k, v, cu_q, cu_k, len(q), len(k), **options)[None], None

    table, keys, values = table[: len(q)], given["k_cache"], given["v_cache"]
    if module.layer_idx == 0:  # The other layers have the same.
        _step.kv_len, _step.slots = _last_slots(cu_k, table, keys.shape[1])
    write_cache_(keys, k, _step.slots)
    write_cache_(values, v, _step.slots)
    out = attention(q[:, None], keys, values, kv_len=_step.kv_len, block_table=table, **options)
    return out.transpose(0, 1), None


def _last_slots(cu_seqlens: Tensor, table: Tensor, page: int) -> tuple[Tensor, Tensor]:
    """Each sequence's length, and its new token's slot. The empty ones pad the batch."""
    kv_len = cu_seqlens[: len(table) + 1].diff()
    last = (kv_len.long() - 1).clamp(min=0)
    slots = table.gather(1, last[:, None] // page)[:, 0].long() * page + last % page
    return kv_len, slots.where(kv_len > 0, -1)


def _update_as_in_5_17(
    module: Any, key: Tensor, value: Tensor, sliding: bool, given: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Later releases have done this to the arguments before they call."""
    cache, layer = given["cache"], module.layer_idx
    if isinstance(by_kind := given["cu_seq_lens_k"], dict):
        given["cu_seq_lens_k"] = by_kind["sliding_attention" if sliding else "full_attention"]
    if given["block_table"] is None:
        width = value.shape[-1]  # Its values must be as wide as its keys.
        value = F.pad(value, (0, key.shape[-1] - width))
        key, value = cache.update(key, value, layer, given["read_index"], given["write_index"])
        return key.transpose(0, 1)[None], value[..., :width].transpose(0, 1)[None]
    group, place = cache.layer_index_to_group_indices[layer]
    given["block_table"] = given["block_table"][group]
    given["k_cache"] = cache.key_cache[place].unflatten(0, (-1, cache.block_size))
    given["v_cache"] = cache.value_cache[place].unflatten(0, (-1, cache.block_size))
    return key, value
