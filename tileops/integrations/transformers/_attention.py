"""Transformers' attention hook."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tileops.functional import attention, attention_varlen
from tileops.integrations.transformers._fallback import attempt, leave, policy_of, subclass_obstacle
from tileops.integrations.transformers._mask import Mask
from tileops.integrations.transformers._own_attention import (
    eager_adds_bias,
    own_mask,
    previous_of,
    run_own,
    unserved_keywords,
)
from tileops.integrations.transformers._packing import find_bounds
from tileops_core.specs.attention.rules import USUAL_HEAD_DIM

IMPLEMENTATION = "tileops"
BATCHING = "tileops_flash"
"""Its name while continuous batching runs the model."""
_BIAS = "position_bias"
# Up to so many queries, a copy of the keys would cost more than the attention itself.
_DECODING = 16
# Their product is added to a padded key's score. Each fits float16.
_QUERY_MARK, _PADDING_MARK = 1024.0, -1024.0
_EXTRA_CHANNELS = 8


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, Dv]`.

    The window comes from the mask, as in eager attention: some models pass no `sliding_window`.
    """
    previous = previous_of(module)
    # SDPA has neither a cap nor sinks, so those are always as in the model's eager function.
    softcap, sinks = keywords.get("softcap"), keywords.get("s_aux")
    eager = previous == "eager" or softcap is not None or sinks is not None
    mask = _as_seen_before(module, query, key, attention_mask, previous, keywords)
    # An encoder's positions may restart for other reasons. Only flash attention parts it there.
    may_restart = previous == "flash" or (
        isinstance(attention_mask, Mask) and attention_mask.causal
    )
    positions = keywords.get("position_ids") if may_restart else None
    bounds = find_bounds(mask, keywords, positions, policy_of(module).recurrences_pack)

    bias = keywords.get(_BIAS) if not eager or eager_adds_bias(type(module)) else None

    if reason := _obstacle(module, query, key, attention_mask, keywords):
        out = leave(module, reason)
    else:
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        options = {"scale": keywords.get("scaling"), "softcap": softcap, "sinks": sinks}
        options["deterministic"] = bool(keywords.get("deterministic"))
        if _needs_every_pair(q, k, attention_mask, mask, bounds, bias, softcap):
            given = attention_mask if isinstance(attention_mask, Tensor) else mask
            pairs = own_mask(given, bounds and bounds[0], eager, q.device, may_skip=False)
            out = attempt(module, attention, q, k, v, bias=_sum(pairs, bias, q, eager), **options)
            if out is not None:
                return out, None
        else:
            out = _serve(module, q, k, v, mask, bounds, options, bias)
    if out is None:
        own: Mask | Tensor | None = attention_mask if isinstance(attention_mask, Tensor) else mask
        if attention_mask is None and bounds is None:
            own = None
        if own is mask and not eager:
            keywords["is_causal"] = mask.causal
        return run_own(module, (query, key, value), own, bounds and bounds[0], eager, keywords)
    additive = previous == "eager" or bias is not None
    if mask.tokens is not None and additive and sinks is None and query.shape[2] > 1:
        # Where an additive mask hides every key, it weighs them all alike. The last padded
        # position of a left-padded row predicts the first token, so this can reach a loss.
        mean = value.mean(2).repeat_interleave(query.shape[1] // value.shape[1], 1)
        out = torch.where(_blind(mask, out), mean[:, None].to(out.dtype), out)
    return out, None


def _as_seen_before(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    given: Mask | Tensor | None,
    previous: str,
    keywords: dict[str, Any],
) -> Mask:
    """Eager attention obeys the mask alone. Flash attention obeys the module's `is_causal`, and
    SDPA does so whenever transformers gives it no mask."""
    causal = keywords.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if not isinstance(given, Mask):
        shape = (query.shape[0], 1, query.shape[2], key.shape[2])
        # No text's bounds cut a ready-made mask, or an encoder without one: that reads images.
        config = getattr(module, "config", None) if causal and given is None else None
        causal = bool(causal and previous != "eager" and shape[2] > 1)
        return Mask(shape, query.dtype, query.device, causal, config=config)
    if causal == given.causal or previous == "eager":
        return given
    if previous == "flash" and not causal:
        window = given.window and (given.window[0], given.window[0])
    elif given.once("boolean True", lambda: given.boolean(may_skip=True)) is None:
        window = None
    else:
        return given
    mask = copy.copy(given)
    mask.causal, mask.window, mask.kept = bool(causal), window, None
    if mask.padding == "right":
        mask.padding, mask.kv_start, mask.kv_len = "any", None, None
    return mask


def _obstacle(
    module: nn.Module, query: Tensor, key: Tensor, given: Any, keywords: dict[str, Any]
) -> str | None:
    """Why no backend can serve the call."""
    if keywords.get("dropout"):
        return "it has attention dropout"
    if keywords.get("output_attentions"):
        return "output_attentions=True needs the weights, which kernels never form"
    for name in unserved_keywords(type(module)):
        if name != _BIAS and isinstance(keywords.get(name), Tensor):
            return takes(name)
    if given is None:
        causal = keywords.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        if causal and previous_of(module) != "eager" and 1 < query.shape[2] != key.shape[2]:
            return "it is causal over more keys than queries, and has no mask"
    elif not isinstance(given, Mask):
        if not isinstance(given, Tensor) or given.dim() != 4 or subclass_obstacle(given):
            return "its mask is not a plain tensor of four dimensions"
    elif given.shape[0] != query.shape[0] or given.shape[3] != key.shape[2]:
        return "its mask was made for other keys"
    return None


def _needs_every_pair(
    q: Tensor,
    k: Tensor,
    given: Mask | Tensor | None,
    mask: Mask,
    bounds: object,
    bias: Tensor | None,
    softcap: float | None,
) -> bool:
    """Whether only a bias with an entry for each query and key can say what the mask does."""
    if isinstance(given, Tensor) or mask.used is not None or mask.pattern is not None:
        return True
    if mask.shape[2] != q.shape[1] and (mask.causal or mask.window or mask.tokens is not None):
        return True
    if bias is not None:
        return bounds is not None or mask.padding != "span"
    return bounds is not None and mask.tokens is not None and not _can_mark(q, softcap)


def _sum(mask: Tensor, bias: Tensor | None, q: Tensor, eager: bool) -> Tensor:
    """Eager attention adds its mask, whatever the dtype."""
    if eager and not mask.is_floating_point():
        mask = mask.to(q.dtype)
    if bias is None:
        return mask
    return (
        bias + mask if mask.is_floating_point() else bias.where(mask, torch.finfo(bias.dtype).min)
    )


def _can_mark(q: Tensor, softcap: float | None) -> bool:
    return softcap is None and q.shape[-1] + _EXTRA_CHANNELS <= USUAL_HEAD_DIM


def takes(keyword: str) -> str:
    return f"it takes the tensor {keyword}"


def _serve(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    bounds: tuple[Tensor, Tensor] | None,
    options: dict[str, Any],
    bias: Tensor | None,
) -> Tensor | None:
    if mask.tokens is not None and (mask.padding == "any" or bounds is not None):
        if bounds is not None or (q.shape[1] > _DECODING and _can_mark(q, options["softcap"])):
            return _with_marked_padding(module, q, k, v, mask, bounds, options)
        options["bias"] = mask.tokens.to(q.device)[:, None, None]
        return _call(module, q, k, v, mask, None, None, _beside(q, mask.kv_len), options)
    if bias is not None:
        options["bias"] = bias
    kv_start, kv_len = _beside(q, mask.kv_start), _beside(q, mask.kv_len)
    if mask.padding == "span":
        return _call(module, q, k, v, mask, bounds, kv_start, kv_len, options)
    # Kernels give nothing to a query past the last key, though it sees the keys before it. In
    # reverse order it comes before the first key, and looks ahead to them.
    assert kv_start is not None and kv_len is not None
    keys = k.shape[1]
    left, right = mask.window or (-1, 0)
    end = keys - kv_start
    lengths = {"q_len": end, "kv_start": keys - kv_len, "kv_len": end}
    q, k, v = q.flip(1), k.flip(1), v.flip(1)
    out = attempt(module, attention, q, k, v, window=(right, left), **lengths, **options)
    return None if out is None else out.flip(1)


def _with_marked_padding(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    bounds: tuple[Tensor, Tensor] | None,
    options: dict[str, Any],
) -> Tensor | None:
    """Hide keys anywhere by one more channel, whose product lowers their scores to nothing.

    That keeps the quickest kernels, forward and backward, which a bias would not.
    """
    assert mask.tokens is not None
    width = q.shape[-1]
    if options["scale"] is None:
        options["scale"] = width**-0.5
    marks = (~mask.tokens.to(k.device) * _PADDING_MARK).to(k.dtype)[..., None, None]
    k = torch.cat([k, marks.expand(*k.shape[:3], _EXTRA_CHANNELS)], -1)
    q = F.pad(q, (0, _EXTRA_CHANNELS), value=_QUERY_MARK / _EXTRA_CHANNELS)
    kv_len = _beside(q, mask.kv_len) if bounds is None else None
    out = _call(module, q, k, v, mask, bounds, None, kv_len, options)
    return None if out is None else out.masked_fill(_blind(mask, out), 0)


def _call(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    bounds: tuple[Tensor, Tensor] | None,
    kv_start: Tensor | None,
    kv_len: Tensor | None,
    options: dict[str, Any],
) -> Tensor | None:
    options["causal"], options["window"] = mask.causal, mask.window
    if bounds is None:
        return attempt(module, attention, q, k, v, kv_start=kv_start, kv_len=kv_len, **options)
    rows = (x.flatten(0, 1) for x in (q, k, v))
    longest = q.shape[0] * k.shape[1]  # Only a hint. The exact one would make a plan each batch.
    edges = (_beside(q, x) for x in bounds)
    out = attempt(module, attention_varlen, *rows, *edges, longest, longest, **options)
    return None if out is None else out.unflatten(0, q.shape[:2])


def _blind(mask: Mask, out: Tensor) -> Tensor:
    return mask.once("blind", mask.blind).to(out.device)


def _beside(q: Tensor, x: Tensor | None) -> Tensor | None:
    """A model's layers may lie on several devices."""
    return x if x is None or x.device == q.device else x.to(q.device)
