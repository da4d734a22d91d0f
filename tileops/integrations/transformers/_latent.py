"""DeepSeek's attention on its latents, which transformers would expand for every head.

`kv_b_proj` is folded into the queries and the result instead, as `q·(Wc) = (Wᵀq)·c`. Each function
here gives None for a call that it cannot serve, and the model's own lines then run.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.functional import gemm, index_scores, mla_decode, sparse_mla, topk_indices
from tileops.integrations.transformers._attention import IMPLEMENTATION
from tileops.integrations.transformers._fallback import attempt, leave, offer
from tileops.integrations.transformers._linear import Linear
from tileops.integrations.transformers._mask import Mask
from tileops.integrations.transformers._style import is_bare, member, runs
from tileops.layers import FP8Linear, Int4Linear
from tileops.layers._plain import forwards_of, is_plain
from tileops.layers._split import is_only_split, matrix_of_heads, shared_by_heads

_QUANTIZED = forwards_of(FP8Linear, Int4Linear)


def decode(
    module: Any, query: Tensor, latent: Tensor, place: Tensor, mask: Any, keywords: dict[str, Any]
) -> Tensor | None:
    """For one new token, `query [B, H, 1, D]`, over `latent` and `place`, both `[B, 1, S, _]`."""
    batch, _, keys, rank = latent.shape
    if query.shape[2] != 1 or not isinstance(mask, Mask) or _obstacle(module, keywords):
        return None
    unusual = mask.window, mask.pattern, mask.used, mask.bounds, keywords.get("cu_seq_lens_q")
    fits = mask.causal and mask.shape[0] == batch and mask.shape[3] == keys
    ours = module.config._attn_implementation == IMPLEMENTATION
    if not (fits and ours) or any(each is not None for each in unusual):
        return None
    up = _up_projections(module, query)
    q = _absorbed(offer, query, up, place)
    if q is None:
        return None
    rows = _rows(module, latent, place, q)
    kv_len, slots = mask.once("latent rows", lambda: _visible_rows(mask))
    cache = rows[:, 0] if slots is None else rows.view(batch * keys, 1, -1)
    tensors = q[:, None], cache, kv_len.to(q.device), None if slots is None else slots.to(q.device)
    mixed = offer(mla_decode, *tensors, scale=module.scaling, v_dim=rank)
    return None if mixed is None else _values(mixed, up, module.v_head_dim)


def _visible_rows(mask: Mask) -> tuple[Tensor, Tensor | None]:
    """How many each sequence has. With padding also their slots, as pages of one row."""
    batch, _, _, keys = mask.shape
    kv_len = mask.kv_len
    if kv_len is None:
        kv_len = torch.full((batch,), keys, dtype=torch.int32, device=mask.device)
    if mask.tokens is None:
        return kv_len, None
    slots = torch.arange(batch * keys, dtype=torch.int32, device=mask.device).view(batch, keys)
    seen = mask.tokens & (slots[:1] < kv_len[:, None])
    return seen.sum(1, dtype=torch.int32), slots.gather(1, (~seen).byte().argsort(stable=True))


def attend_sparsely(
    module: Any,
    query: Tensor,
    latent: Tensor,
    place: Tensor,
    indices: Tensor,
    mask: Tensor | None,
    keywords: dict[str, Any],
) -> Tensor | None:
    """Each query sees the rows in `indices [B, T, k]`, less those that a mask hides."""
    batch, _, keys, rank = latent.shape
    implementation = module.config._attn_implementation
    if mask is not None and (mask.dtype is not torch.bool or mask.shape[1] != 1):
        return leave(module, "its mask is additive, as eager attention's is, or differs by head")
    if implementation not in ("eager", "sdpa"):
        return leave(module, f"it uses the attention implementation {implementation!r}")
    if reason := _obstacle(module, keywords):
        return leave(module, reason)
    up = _up_projections(module, query)
    q = _absorbed(partial(attempt, module), query, up, place)
    if q is None:
        return None
    seen = (indices >= 0) & (indices < keys)
    if mask is not None:
        seen = seen & mask[:, 0].expand(batch, -1, -1).gather(2, indices.long())
    firsts = keys * torch.arange(batch, dtype=indices.dtype, device=indices.device)
    slots = (indices + firsts[:, None, None]).where(seen, -1).flatten(0, 1)
    rows = _rows(module, latent, place, q).flatten(0, 2)
    mixed = attempt(module, sparse_mla, q, rows, slots, scale=module.scaling, v_dim=rank)
    if mixed is None:
        return None
    mixed = mixed.unflatten(0, (batch, -1))
    if implementation == "eager":  # Where it hides every key, it weighs them all alike.
        mixed = mixed.where(seen.any(2)[..., None, None], latent.mean(2, True).to(q.dtype))
    return _values(mixed, up, module.v_head_dim)


def _obstacle(module: Any, keywords: dict[str, Any]) -> str | None:
    up = member(module, "kv_b_proj")
    plain = is_bare(up, Linear) or is_plain(up, _QUANTIZED) or _is_only_split(up)
    if not plain or member(up, "bias") is not None or "expand_kv" in module.__dict__:
        return "its kv_b_proj has a hook, an adapter or a bias, so it must be called on every key"
    if module.training and module.attention_dropout:
        return "it has attention dropout"
    if keywords.get("output_attentions") or module.config.output_attentions:
        return "output_attentions=True needs the weights, which kernels never form"
    return None


def _is_only_split(up: Any) -> bool:
    return runs(type(up), Linear) and is_only_split(up, {type(up): Linear.forward})


def _rows(module: Any, latent: Tensor, place: Tensor, q: Tensor) -> Tensor:
    """A split `kv_b_proj` would have summed its input's gradient over the ranks."""
    if q.shape[1] != module.num_heads:
        latent = shared_by_heads(latent, member(module, "kv_b_proj"))
    return torch.cat([latent.to(q.dtype), place.to(q.dtype)], -1)


def _up_projections(module: Any, query: Tensor) -> Tensor:
    """`[H, keys' and values' channels, rank]`. Expanding codes costs as much as a short cache."""
    up = member(module, "kv_b_proj")
    weight = member(up, "weight") if isinstance(up, Linear) else up.dequantize(query.dtype)
    return matrix_of_heads(weight, query.shape[1], module.qk_nope_head_dim + module.v_head_dim)


def _absorbed(call: Any, query: Tensor, up: Tensor, place: Tensor) -> Tensor | None:
    """`[B·T, H, rank + place]`."""
    width = query.shape[3] - place.shape[3]
    by_head = query.transpose(0, 1).flatten(1, 2)
    content = call(gemm, by_head[..., :width], up[:, :width], trans_b=False)
    if content is None:
        return None
    return torch.cat([x.transpose(0, 1) for x in (content, by_head[..., width:].to(content))], -1)


def _values(mixed: Tensor, up: Tensor, width: int) -> Tensor:
    """From `[B, T, H, rank]` to `[B, T, H, width]`."""
    out = gemm(mixed.flatten(0, 1).transpose(0, 1), up[:, -width:])
    return out.transpose(0, 1).unflatten(0, mixed.shape[:2])


def score(indexer: Any, q: Tensor, k: Tensor, weights: Tensor) -> Tensor | None:
    """`[B, T, S]`, from `q [B, T, H, D]` and `k [B, S, D]`. Each sequence's keys are one page."""
    batch, length = q.shape[:2]
    pages = torch.arange(batch * length, dtype=torch.int32, device=q.device) // length
    bounds = torch.zeros_like(pages), torch.full_like(pages, k.shape[1])
    weights = weights.flatten(0, 1) * indexer.softmax_scale
    # A block of tokens shares its loads only where there are no pages.
    k, table = (k[0], None) if batch == 1 else (k, pages[:, None])
    tensors = q.flatten(0, 1), k.to(q.dtype), weights, *bounds
    scores = attempt(indexer, index_scores, *tensors, block_table=table)
    return None if scores is None else scores.unflatten(0, (batch, length))


def best_or_none(scores: Tensor, count: int) -> Tensor | None:
    """`count` columns of each row, with -1 once the finite scores run out."""
    found = offer(topk_indices, scores.flatten(0, -2), count)
    return None if found is None else found.unflatten(0, scores.shape[:-1])


def best(scores: Tensor, count: int) -> Tensor:
    """As `topk`: up to `count` columns, with hidden ones once the finite scores run out."""
    found, kept = best_or_none(scores, count), min(count, scores.shape[-1])
    if found is None:
        return scores.topk(kept).indices.int()
    return found.where(found >= 0, scores.argmin(-1, True).int())[..., :kept]
