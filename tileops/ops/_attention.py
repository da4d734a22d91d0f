"""Softmax attention."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op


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

    _FUNCTION = functional.attention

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

    _FUNCTION = functional.attention_varlen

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
        super().__init__(functional.merge_attention)

    def __call__(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Any:
        return self._call(out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)


class WriteCacheOp(_Op):
    """`tileops.functional.write_cache_`."""

    def __init__(self) -> None:
        super().__init__(functional.write_cache_)

    def __call__(self, cache: Tensor, values: Tensor, slots: Tensor) -> Any:
        return self._call(cache=cache, values=values, slots=slots)
