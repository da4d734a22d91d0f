"""Transformers' attention hook."""

from typing import Any

from torch import Tensor, nn

from tileops.functional import attention
from tileops.integrations.transformers._mask import Mask, refusal

IMPLEMENTATION = "tileops"
# Models forward their own keywords to the hook. Any other tensor may change the answer.
_IRRELEVANT_TENSORS = frozenset(
    (
        "cache_position",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "position_ids",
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
    causal, window, keys, q_len, kv_start, kv_len = attention_mask
    if keys != key.shape[2]:
        raise refusal(f"{key.shape[2]} keys under a mask made for {keys}")
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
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
