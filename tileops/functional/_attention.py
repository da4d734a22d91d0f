"""Softmax attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tileops_core.dispatch import OPERATORS

_ATTENTION = OPERATORS["attention"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_len: Tensor | None = None,
    kv_start: Tensor | None = None,
    kv_len: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """Multi-head, grouped-query or multi-query attention. Forward only.

    Sequence `b` owns the keys `kv_start[b] <= j < kv_len[b]`. Its query `i < q_len[b]` stands at
    `p = kv_len[b] - q_len[b] + i`. A query with no key gives 0 and an `lse` of -inf.

    Args:
        q: `[B, Sq, Hq, D]`. `D` and `Dv` are multiples of 8 up to 256.
        k: `[B, Sk, Hkv, D]`, where `Hq` is a multiple of `Hkv`.
        v: `[B, Sk, Hkv, Dv]`.
        causal: keep `j <= p`. Aligned bottom-right, unlike PyTorch's SDPA.
        scale: multiplies `q·k`; `D ** -0.5` by default.
        window: `(left, right)` keeps `p - left <= j <= p + right`; -1 is no limit.
        softcap: replaces each score with `softcap * tanh(score / softcap)`.
        sinks: `[Hq]`, one more logit for each head, which has no value.
        q_len, kv_start, kv_len: `[B]`, int32 or int64; `Sq`, 0 and `Sk` by default.
        return_lse: also return the float32 log-sum-exp of the scores, `[B, Hq, Sq]`.
        deterministic: give a sequence the same bits on every run, whatever else is in the batch.

    Returns:
        `out [B, Sq, Hq, Dv]`, or `(out, lse)`.
    """
    if isinstance(window, list):
        window = tuple(window)
    outputs = _ATTENTION(
        (q, k, v, sinks, q_len, kv_start, kv_len), (causal, scale, window, softcap, deterministic)
    )
    return outputs if return_lse else outputs[0]
