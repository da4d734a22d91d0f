"""Transformers' mask hook: work out from its arguments what a mask says."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask
from transformers.utils.import_utils import is_tracing

from tileops.integrations.transformers._mask import Mask
from tileops.integrations.transformers._packing import bounds_of

_PATTERN = "its mask has chunks, image blocks or a custom function"


class _Generating(threading.local):
    """What is known of the `generate` call that this thread is in."""

    only_left_padded = False
    may_overshoot = False


GENERATING = _Generating()


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """Runs once a forward pass for each type of layer. The arguments are transformers'."""
    if isinstance(attention_mask, Mask):  # `generate` prepares a static cache's mask in advance.
        return attention_mask
    causal = allow_is_bidirectional_skip is None  # Only bidirectional masks pass it.
    window = None
    if local_size is not None:
        window = (local_size - 1, 0) if causal else (local_size, local_size)
    # Transformers allows a skip only if it has added nothing to the pattern but a window or chunks.
    skippable = bool(allow_is_causal_skip or allow_is_bidirectional_skip)
    # A static cache has an offset tensor that it changes later, which this subtraction copies.
    first_query = q_offset - kv_offset
    shape = (batch_size, 1, q_length, kv_length)
    mask = Mask(shape, dtype, device, causal, window, first_query, config, skippable)

    plain = causal_mask_function if causal else bidirectional_mask_function
    chunked = getattr(config, "attention_chunk_size", None) is not None
    first_step = not isinstance(q_offset, Tensor) and q_offset == 0 and q_length == kv_length
    known = not use_vmap and (attention_mask is None or attention_mask.dim() == 2)
    if known and mask_function is not plain and (chunked or not skippable):
        packable = first_step and attention_mask is None and not chunked
        known = _matches(mask, mask_function, kv_offset, packable, chunked)
    if not known:
        mask.pattern = sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        return mask
    if first_step and mask.bounds is None and q_length > 1:
        mask.restarts = []

    # A static cache has unused keys at the end.
    end = first_query + q_length if causal or window is not None else kv_length
    if attention_mask is not None:
        tokens = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
        if missing := kv_length - tokens.shape[1]:  # Keys past the mask's end are padding.
            tokens = F.pad(tokens, (0, missing))
        _read_padding(mask, tokens.expand(batch_size, -1), end)
    if mask.kv_len is None and (isinstance(end, Tensor) or end != kv_length):
        mask.kv_len = (torch.zeros(batch_size, dtype=torch.int32, device=device) + end).int()
    return mask


def _read_padding(mask: Mask, tokens: Tensor, end: int | Tensor) -> None:
    """Choose the cheapest exact way to hide the padding among the first `end` keys."""
    if is_tracing(tokens):  # A graph cannot read the values, so it must be right for any.
        mask.tokens, mask.padding = tokens, "any"
        return
    _, _, queries, keys = mask.shape
    counted = not isinstance(end, Tensor)
    if counted and queries == 1 and tokens[:, :end].all():  # The quickest test, for decoding.
        return
    if isinstance(end, Tensor) and queries == 1 and GENERATING.only_left_padded:
        # Reading the values would make the host wait for the step before.
        mask.tokens = tokens.clone()
        mask.kv_len = tokens.new_zeros(len(tokens), dtype=torch.int32) + end.int()
        mask.kv_start = mask.kv_len - tokens.sum(1, dtype=torch.int32)
        return
    index = torch.arange(keys, device=tokens.device)
    real = tokens if counted and end == keys else tokens & (index < end)
    start = real.int().argmax(1)
    stop = start + real.sum(1)
    holes = (real & (index >= stop[:, None])).any(1)
    has_holes, on_left, on_right = torch.stack([holes, start > 0, stop < end]).any(1).tolist()
    if counted and not (has_holes or on_left or on_right):
        return
    mask.tokens = tokens.clone()  # A compiled decode step must see the same strides each time.
    past_the_end = on_right and (mask.causal or mask.window is not None)
    reversible = counted and end == queries == keys and (mask.causal or not on_left)
    if has_holes or (past_the_end and not reversible):
        mask.padding = "any"
    else:
        mask.padding = "right" if past_the_end else "span"
        mask.kv_start, mask.kv_len = start.int(), stop.int()


def _matches(
    mask: Mask, function: Callable[..., Tensor], kv_offset: int, packable: bool, chunked: bool
) -> bool:
    """Whether `function` is `mask`'s pattern, perhaps in packed sequences, whose bounds it sets.

    Transformers' own patterns give a query one run of keys, so both sides of its ends decide it.
    """
    batch, _, length, keys = mask.shape
    rows = torch.arange(batch, device=mask.device)[:, None, None, None]
    traced = is_tracing(rows)
    if traced and (chunked or function.__name__ != "and_mask"):
        return False  # Only their values could tell, and a graph cannot read those.
    queries = torch.arange(length, device=mask.device) + (mask.first_query + kv_offset)
    queries = queries[None, None, :, None]
    sees = partial(function, rows, torch.zeros_like(rows[:1]))
    left, right = mask.reach()
    low, high = queries - left, queries + right
    if packable:  # A sequence starts at each query that cannot see the token before it.
        starts = ~sees(queries, (queries - 1).clamp(min=0)).expand(batch, 1, -1, 1)
        low = low.maximum((queries * starts).cummax(2).values)
        if not mask.causal:
            ends = torch.where(starts.roll(-1, 2), queries, keys)
            high = high.minimum(ends.flip(2).cummin(2).values.flip(2))
    low, high = torch.broadcast_tensors(low, high)
    tried = torch.cat([low - 1, low, high, high + 1], -1).clamp(kv_offset, kv_offset + keys - 1)
    same = (sees(queries, tried) == ((tried >= low) & (tried <= high))).all()
    if traced:
        torch._assert_async(same, f"TileOPs cannot serve this attention in a graph: {_PATTERN}")
    elif not same:
        return False
    if packable:
        mask.bounds = bounds_of(starts[:, 0, 1:, 0], may_count=True)
    return True
