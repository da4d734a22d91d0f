"""Operators over rows and elements."""

from typing import Any

import torch
from torch import Tensor

from tileops import functional
from tileops.ops._base import _Op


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


class AddRMSNormOp(_Op):
    """`tileops.functional.add_rms_norm` with its options bound."""

    def __init__(self, eps: float = 1e-6, *, weight_offset: float = 0.0) -> None:
        super().__init__(functional.add_rms_norm, eps=eps, weight_offset=weight_offset)

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor | None) -> Any:
        return self._call(x=x, residual=residual, weight=weight)


class LayerNormOp(_Op):
    """`tileops.functional.layer_norm` with its option bound."""

    def __init__(self, eps: float = 1e-5) -> None:
        super().__init__(functional.layer_norm, eps=eps)

    def __call__(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
        return self._call(x=x, weight=weight, bias=bias)


class SoftmaxOp(_Op):
    """`tileops.functional.softmax` with its option bound."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(functional.softmax, dim=dim)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class LogSoftmaxOp(_Op):
    """`tileops.functional.log_softmax` with its option bound."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(functional.log_softmax, dim=dim)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class CrossEntropyOp(_Op):
    """`tileops.functional.cross_entropy` with its options bound."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            functional.cross_entropy,
            ignore_index=ignore_index,
            reduction=reduction,
            out_dtype=out_dtype,
        )

    def __call__(self, logits: Tensor, target: Tensor) -> Any:
        return self._call(logits=logits, target=target)


class ReduceOp(_Op):
    """`tileops.functional.reduce` with its options bound."""

    def __init__(self, kind: str, dim: int = -1, keepdim: bool = False) -> None:
        super().__init__(functional.reduce, kind=kind, dim=dim, keepdim=keepdim)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class GatedActivationOp(_Op):
    """`tileops.functional.gated_activation` with its option bound."""

    def __init__(self, activation: str = "silu") -> None:
        super().__init__(functional.gated_activation, activation=activation)

    def __call__(self, gate: Tensor, up: Tensor) -> Any:
        return self._call(gate=gate, up=up)
