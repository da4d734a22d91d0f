"""The operators as objects: options go to the constructor, and tensors to the call."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops import functional
from tileops_core.dispatch import OPERATORS

__all__ = [
    "AttentionOp",
    "AttentionVarlenOp",
    "GemmOp",
    "MergeAttentionOp",
    "RMSNormOp",
    "RopeOp",
    "WriteCacheOp",
]


class _Op:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function = function
        self._options = options
        self._last: dict[str, tuple[Sequence[int], torch.dtype]] | None = None
        self._last_lengths: dict[str, Any] = {}

    def _call(self, **arguments: Any) -> Any:
        result = self._function(**arguments, **self._options)
        operator = OPERATORS[self._function.__name__]
        # Shapes and not tensors, which would keep their memory alive.
        self._last = {
            name: (tensor.shape, operator.dtype_under_autocast(name, tensor))
            for name, tensor in arguments.items()
            if isinstance(tensor, Tensor)
        }
        self._last_lengths = {name: arguments[name] for name in operator.spec.checked}
        return result

    def eval_roofline(self) -> tuple[int, int]:
        """The last call's `(flops, nbytes)`, counting each input and output once.

        Only the rows that its lengths cover count. They are read now, from the device.
        """
        if self._last is None:
            raise RuntimeError(f"call this {type(self).__name__} before eval_roofline()")
        tensors = {
            name: torch.empty(shape, dtype=dtype, device="meta")
            for name, (shape, dtype) in self._last.items()
        }
        spec = OPERATORS[self._function.__name__].spec
        return spec.roofline(*spec.split({**tensors, **self._last_lengths, **self._options}))

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__name__}({options})"


class GemmOp(_Op):
    """`tileops.functional.gemm` with its options bound."""

    def __init__(
        self,
        *,
        trans_a: bool = False,
        trans_b: bool = True,
        activation: str | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            functional.gemm,
            trans_a=trans_a,
            trans_b=trans_b,
            activation=activation,
            out_dtype=out_dtype,
        )

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Any:
        return self._call(a=a, b=b, bias=bias)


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


class RopeOp(_Op):
    """`tileops.functional.rope` with its option bound."""

    def __init__(self, *, interleaved: bool = False) -> None:
        super().__init__(functional.rope, interleaved=interleaved)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return self._call(x=x, cos=cos, sin=sin)


class RMSNormOp(_Op):
    """`tileops.functional.rms_norm` with its options bound."""

    def __init__(self, eps: float = 1e-6, *, weight_offset: float = 0.0) -> None:
        super().__init__(functional.rms_norm, eps=eps, weight_offset=weight_offset)

    def __call__(self, x: Tensor, weight: Tensor | None = None) -> Any:
        return self._call(x=x, weight=weight)
