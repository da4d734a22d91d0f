"""Softmax attention."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from tileops._arguments import as_scale
from tileops.functional._op import _Op
from tileops_core.destination import into
from tileops_core.dispatch import OPERATORS

_ATTENTION = OPERATORS["attention"]
_ATTENTION_VARLEN = OPERATORS["attention_varlen"]
_MERGE_ATTENTION = OPERATORS["merge_attention"]
_WRITE_CACHE = OPERATORS["write_cache_"]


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
    block_table: Tensor | None = None,
    bias: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """Multi-head, grouped-query or multi-query attention. Differentiable, unless paged or FP8.

    Sequence `b` owns the keys `kv_start[b] <= j < kv_len[b]`. Its query `i < q_len[b]` stands at
    `p = kv_len[b] - q_len[b] + i`. A query with no key gives 0, and an `lse` of -inf or its sink.

    Args:
        q: `[B, Sq, Hq, D]`. `D` and `Dv` go up to 512. Other than multiples of 8 cost a copy.
        k: `[B, Sk, Hkv, D]`, where `Hq` is a multiple of `Hkv`.
        v: `[B, Sk, Hkv, Dv]`. `k` and `v` may be `float8_e4m3fn`, and then `q` may be too.
        causal: keep `j <= p`. Aligned bottom-right, unlike PyTorch's SDPA.
        scale: multiplies `q·k`; `D ** -0.5` by default.
        window: `(left, right)` keeps `p - left <= j <= p + right`; -1 is no limit.
        softcap: replaces each score with `softcap * tanh(score / softcap)`.
        sinks: `[Hq]`, one more logit for each head, which has no value.
        q_len, kv_start, kv_len: `[B]`, int32 or int64; `Sq`, 0 and `Sk` by default.
        block_table: `[B, max_pages]`, each sequence's pages in order. `k` and `v` are then
            `[pages, page, Hkv, D]`, and `kv_len` is required. An entry that no query reaches
            may hold anything.
        bias: broadcasts to `[B, Hq, Sq, Sk]`; with pages, `Sk` is `max_pages * page`. A float one
            is added to the score after `softcap`, and a boolean one keeps where it is True. It
            gets no gradient.
        q_scale, k_scale, v_scale: an FP8 value is its code times its scale: float32, a scalar,
            `[Hkv]` or `[B, Hkv]`; 1 by default.
        out: is filled and returned. It may not overlap an input, and there are no gradients.
        return_lse: also return the float32 log-sum-exp of the scores, `[B, Hq, Sq]`.
        deterministic: give a sequence the same bits on every run, whatever else is in the batch.

    Returns:
        `out [B, Sq, Hq, Dv]` in `q`'s dtype, or bfloat16 if that is FP8; or `(out, lse)`.
    """
    if isinstance(window, list):
        window = tuple(window)
    scales: Any = (q_scale, k_scale, v_scale)
    if q_scale is not None or k_scale is not None or v_scale is not None:
        scales = [as_scale(each, q) for each in scales]
    tensors = (q, k, v, sinks, q_len, kv_start, kv_len, block_table, bias, *scales)
    options = (causal, scale, window, softcap, deterministic)
    outputs = (
        _ATTENTION(tensors, options) if out is None else into(out, _ATTENTION, tensors, options)
    )
    return outputs if return_lse else outputs[0]


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    kv_len: Tensor | None = None,
    block_table: Tensor | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`attention` over sequences packed end to end. Differentiable, unless paged or FP8.

    One call serves a server's whole step: any mix of decoding sequences and prompts.

    A row outside every sequence is a query with no key. Options not listed are `attention`'s.

    Args:
        q, k, v: `[Tq, Hq, D]`, `[Tk, Hkv, D]` and `[Tk, Hkv, Dv]`.
        cu_seqlens_q, cu_seqlens_k: `[B + 1]`; sequence `b` has the rows from entry `b` up to
            entry `b + 1`.
        max_seqlen_q, max_seqlen_k: the longest sequence's lengths. They help to choose a kernel,
            and a wrong one costs only speed.
        kv_len: `[B]`; each sequence uses only that many of its keys.
        block_table: `[B, max_pages]`. `k` and `v` are then `[pages, page, Hkv, D]`, `kv_len` is
            required, and `cu_seqlens_k` is None.

    Returns:
        `out [Tq, Hq, Dv]`, or with `return_lse`, `(out, lse [Hq, Tq])`.
    """
    if isinstance(window, list):
        window = tuple(window)
    scales: Any = (q_scale, k_scale, v_scale)
    if q_scale is not None or k_scale is not None or v_scale is not None:
        scales = [as_scale(each, q) for each in scales]
    tensors = (q, k, v, cu_seqlens_q, cu_seqlens_k, sinks, kv_len, block_table, *scales)
    options = (max_seqlen_q, max_seqlen_k, causal, scale, window, softcap, deterministic)
    op = _ATTENTION_VARLEN
    outputs = op(tensors, options) if out is None else into(out, op, tensors, options)
    return outputs if return_lse else outputs[0]


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` over the union of two disjoint sets of keys. Differentiable.

    Each side is the result of `attention` or `attention_varlen` with `return_lse`. A side whose
    `lse` is -inf is ignored. Give `sinks` to one side only, or they count twice.
    """
    out, lse = _MERGE_ATTENTION((out_a, lse_a, out_b, lse_b), ())
    return out, lse


def write_cache_(
    cache: Tensor, values: Tensor, slots: Tensor, *, scale: Tensor | float | None = None
) -> Tensor:
    """Write rows into a paged cache, in place, and return it. Not differentiable.

    Args:
        cache: `[pages, page, ...]`. Under torch.compile, pass a whole tensor: Inductor may copy
            all of one to write into a slice of it.
        values: `[T, ...]`, in the cache's dtype, or floats for a `float8_e4m3fn` cache.
        slots: `[T]`, each `page_id * page + row`, with no repeats. -1 skips a row.
        scale: floats are stored in FP8 as `values / scale`, saturating at ±448. Float32: a
            scalar, or one for each head of a `[pages, page, head, channel]` cache.
    """
    _WRITE_CACHE((cache, values, slots, scale if scale is None else as_scale(scale, cache)), ())
    return cache


class _AttentionOp(_Op):
    _FUNCTION: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        *,
        causal: bool = False,
        scale: float | None = None,
        window: Sequence[int] | None = None,
        softcap: float | None = None,
        return_lse: bool = False,
        deterministic: bool = False,
    ) -> None:
        super().__init__(
            type(self)._FUNCTION,
            causal=causal,
            scale=scale,
            window=window,
            softcap=softcap,
            return_lse=return_lse,
            deterministic=deterministic,
        )


class AttentionOp(_AttentionOp):
    """`tileops.functional.attention` with its options bound."""

    _FUNCTION = attention

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        sinks: Tensor | None = None,
        q_len: Tensor | None = None,
        kv_start: Tensor | None = None,
        kv_len: Tensor | None = None,
        block_table: Tensor | None = None,
        bias: Tensor | None = None,
        q_scale: Tensor | float | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        out: Tensor | None = None,
    ) -> Any:
        scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        lengths = {"q_len": q_len, "kv_start": kv_start, "kv_len": kv_len}
        given = {"sinks": sinks, "block_table": block_table, "bias": bias, **lengths, **scales}
        return self._call(q=q, k=k, v=v, out=out, **given)


class AttentionVarlenOp(_AttentionOp):
    """`tileops.functional.attention_varlen` with its options bound."""

    _FUNCTION = attention_varlen

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor | None,
        max_seqlen_q: int,
        max_seqlen_k: int,
        *,
        sinks: Tensor | None = None,
        kv_len: Tensor | None = None,
        block_table: Tensor | None = None,
        q_scale: Tensor | float | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        out: Tensor | None = None,
    ) -> Any:
        scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        lengths = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "kv_len": kv_len}
        hints = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        given = {"sinks": sinks, "block_table": block_table, **lengths, **hints, **scales}
        return self._call(q=q, k=k, v=v, out=out, **given)


class MergeAttentionOp(_Op):
    """`tileops.functional.merge_attention`."""

    def __init__(self) -> None:
        super().__init__(merge_attention)

    def __call__(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Any:
        return self._call(out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)


class WriteCacheOp(_Op):
    """`tileops.functional.write_cache_`."""

    def __init__(self) -> None:
        super().__init__(write_cache_)

    def __call__(
        self, cache: Tensor, values: Tensor, slots: Tensor, *, scale: Tensor | float | None = None
    ) -> Any:
        return self._call(cache=cache, values=values, slots=slots, scale=scale)
