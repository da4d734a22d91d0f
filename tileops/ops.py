"""The operators as objects: options go to the constructor, and tensors to the call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops import functional
from tileops_core.dispatch import OPERATORS

__all__ = ["AttentionOp", "GemmOp", "RMSNormOp"]


class _Op:
    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._function = function
        self._options = options
        self._last: dict[str, tuple[Sequence[int], torch.dtype]] | None = None

    def _call(self, **tensors: Tensor | None) -> Any:
        result = self._function(**tensors, **self._options)
        operator = OPERATORS[self._function.__name__]
        # Shapes and not tensors, which would keep their memory alive.
        self._last = {
            name: (tensor.shape, operator.dtype_under_autocast(name, tensor))
            for name, tensor in tensors.items()
            if tensor is not None
        }
        return result

    def eval_roofline(self) -> tuple[int, int]:
        """The last call's `(flops, nbytes)`, counting each input and output once."""
        if self._last is None:
            raise RuntimeError(f"call this {type(self).__name__} before eval_roofline()")
        tensors = {
            name: torch.empty(shape, dtype=dtype, device="meta")
            for name, (shape, dtype) in self._last.items()
        }
        spec = OPERATORS[self._function.__name__].spec
        return spec.roofline(*spec.split({**tensors, **self._options}))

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


class AttentionOp(_Op):
    """`tileops.functional.attention` with its options bound."""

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
            functional.attention,
            causal=causal,
            scale=scale,
            window=window,
            softcap=softcap,
            return_lse=return_lse,
            deterministic=deterministic,
        )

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
    ) -> Any:
        return self._call(q=q, k=k, v=v, sinks=sinks, q_len=q_len, kv_start=kv_start, kv_len=kv_len)


class RMSNormOp(_Op):
    """`tileops.functional.rms_norm` with its options bound."""

    def __init__(self, eps: float = 1e-6, *, weight_offset: float = 0.0) -> None:
        super().__init__(functional.rms_norm, eps=eps, weight_offset=weight_offset)

    def __call__(self, x: Tensor, weight: Tensor | None = None) -> Any:
        return self._call(x=x, weight=weight)
