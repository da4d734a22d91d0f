"""Softmax attention."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from tileops.functional._op import _Op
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
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """Multi-head, grouped-query or multi-query attention. Differentiable, unless paged.

    Sequence `b` owns the keys `kv_start[b] <= j < kv_len[b]`. Its query `i < q_len[b]` stands at
    `p = kv_len[b] - q_len[b] + i`. A query with no key gives 0, and an `lse` of -inf or its sink.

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
        block_table: `[B, max_pages]`, each sequence's pages in order. `k` and `v` are then
            `[pages, page, Hkv, D]`, and `kv_len` is required. An entry that no query reaches
            may hold anything.
        return_lse: also return the float32 log-sum-exp of the scores, `[B, Hq, Sq]`.
        deterministic: give a sequence the same bits on every run, whatever else is in the batch.

    Returns:
        `out [B, Sq, Hq, Dv]`, or `(out, lse)`.
    """
    if isinstance(window, list):
        window = tuple(window)
    outputs = _ATTENTION(
        (q, k, v, sinks, q_len, kv_start, kv_len, block_table),
        (causal, scale, window, softcap, deterministic),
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
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`attention` over sequences packed end to end. Differentiable, unless paged.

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
    outputs = _ATTENTION_VARLEN(
        (q, k, v, cu_seqlens_q, cu_seqlens_k, sinks, kv_len, block_table),
        (max_seqlen_q, max_seqlen_k, causal, scale, window, softcap, deterministic),
    )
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


def write_cache_(cache: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """Write rows into a paged cache, in place, and return it. Not differentiable.

    Args:
        cache: `[pages, page, ...]`. Under torch.compile, pass a whole tensor: Inductor may copy
            all of one to write into a slice of it.
        values: `[T, ...]`, in the cache's dtype.
        slots: `[T]`, each `page_id * page + row`, with no repeats. -1 skips a row.
    """
    _WRITE_CACHE((cache, values, slots), ())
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
    ) -> Any:
        lengths = {"q_len": q_len, "kv_start": kv_start, "kv_len": kv_len}
        return self._call(q=q, k=k, v=v, sinks=sinks, block_table=block_table, **lengths)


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
    ) -> Any:
        lengths = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "kv_len": kv_len}
        hints = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
        return self._call(q=q, k=k, v=v, sinks=sinks, block_table=block_table, **lengths, **hints)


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

    def __call__(self, cache: Tensor, values: Tensor, slots: Tensor) -> Any:
        return self._call(cache=cache, values=values, slots=slots)
