"""Transformers' attention hook."""

from typing import Any

from torch import Tensor, nn

from tileops.functional import attention, attention_varlen
from tileops.integrations.transformers._mask import Mask, refusal, restart_bounds

IMPLEMENTATION = "tileops"
# Models forward their own keywords to the hook. Any other tensor may change the answer.
_IRRELEVANT_TENSORS = frozenset(
    (
        "cache_position",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
    )
)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    output_attentions: bool | None = False,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and returns `[B, S, H, Dv]`.

    The window comes from the mask, as in eager attention: some models pass no `sliding_window`.
    """
    if dropout:
        raise refusal(f"dropout ({dropout}); call model.eval(), or set attention_dropout to 0")
    if output_attentions:
        raise refusal("output_attentions=True, as it never forms the weights")
    for name, other in others.items():
        if name not in _IRRELEVANT_TENSORS and isinstance(other, Tensor):
            raise refusal(f"the argument {name!r}")
    if attention_mask is None:  # The model made no mask; this is SDPA's rule for that.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        attention_mask = Mask(causal, None, key.shape[2])
    elif not isinstance(attention_mask, Mask):
        raise refusal("a ready-made mask; pass a 2-D attention_mask of ones and zeros")
    causal, window, keys, q_len, kv_start, kv_len, bounds, restarts = attention_mask
    if keys != key.shape[2]:
        raise refusal(f"{key.shape[2]} keys under a mask made for {keys}")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise refusal("one of cu_seq_lens_q and cu_seq_lens_k without the other")
        if kv_len is not None or keys != q.shape[1]:
            raise refusal("cu_seq_lens_q with an attention_mask, a static cache or cached tokens")
    elif restarts is not None and position_ids is not None and position_ids.shape[1:] == (keys,):
        cu_seq_lens_q = cu_seq_lens_k = restart_bounds(restarts, position_ids, q.shape[0])
    else:
        cu_seq_lens_q = cu_seq_lens_k = bounds
    if cu_seq_lens_q is not None:
        out = attention_varlen(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            cu_seq_lens_q,
            cu_seq_lens_k,
            q.shape[0] * keys,  # Only a hint. The exact one would make a new plan for each batch.
            q.shape[0] * keys,
            causal=causal,
            scale=scaling,
            window=window,
            softcap=softcap,
            sinks=s_aux,
        )
        return out.unflatten(0, q.shape[:2]), None
    out = attention(
        q,
        k,
        v,
        causal=causal,
        scale=scaling,
        window=window,
        softcap=softcap,
        sinks=s_aux,
        q_len=q_len,
        kv_start=kv_start,
        kv_len=kv_len,
    )
    return out, None
