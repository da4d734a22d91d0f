"""Operators over rows and elements."""

from typing import Any

import torch
from torch import Tensor

from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS

_RMS_NORM = OPERATORS["rms_norm"]
_ADD_RMS_NORM = OPERATORS["add_rms_norm"]
_GATED_RMS_NORM = OPERATORS["gated_rms_norm"]
_LAYER_NORM = OPERATORS["layer_norm"]
_ROPE = OPERATORS["rope"]
_SOFTMAX = OPERATORS["softmax"]
_LOG_SOFTMAX = OPERATORS["log_softmax"]
_CROSS_ENTROPY = OPERATORS["cross_entropy"]
_REDUCE = OPERATORS["reduce"]
_GATED_ACTIVATION = OPERATORS["gated_activation"]


def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, weight_offset: float = 0.0
) -> Tensor:
    """Normalise the last dimension by its root mean square, in float32. Differentiable.

    Args:
        weight: one factor for each column, in `x`'s dtype or float32.
        weight_offset: added to `weight`, if there is one; Gemma's is 1.
    """
    return _RMS_NORM((x, weight), (eps, weight_offset))[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual, weight, eps), x + residual)` in one pass. Differentiable.

    Args:
        x, residual: of one shape and dtype.
        weight, weight_offset: as in `rms_norm`.
    """
    normed, total = _ADD_RMS_NORM((x, residual, weight), (eps, weight_offset))
    return normed, total


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
) -> Tensor:
    """`rms_norm(x, weight) * activation(gate)`, in float32, as after a recurrence. Differentiable.

    Args:
        gate: of `x`'s shape and dtype.
        weight: one factor for each column, in `x`'s dtype or float32.
        activation: `"silu"` or `"sigmoid"`.
        gate_first: compute `rms_norm(x * activation(gate), weight)` instead, as Mamba-2 does.
        group_size: normalise each run of that many columns by itself.
    """
    return _GATED_RMS_NORM((x, gate, weight), (eps, activation, gate_first, group_size))[0]


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Give the last dimension a mean of 0 and a variance of 1, in float32. Differentiable.

    Args:
        weight, bias: one factor and one shift for each column, in `x`'s dtype or float32.
    """
    return _LAYER_NORM((x, weight, bias), (eps,))[0]


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotary position embedding, computed in float32. Differentiable in all three tensors.

    Args:
        x: `[..., H, D]`. Its first `R` channels are rotated, and the rest are kept.
        cos, sin: `[..., R / 2]`, in `x`'s dtype or float32. They broadcast over `x`'s dimensions
            before `H`, so `[S, R / 2]` serves `[B, S, H, D]`.
        interleaved: pair channel `2i` with `2i + 1`, as GPT-J does, and not `i` with `i + R / 2`,
            as Hugging Face's Llama does.
    """
    return _ROPE((x, cos, sin), (interleaved, False))[0]


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`exp(x) / Σ exp(x)` along `dim`, computed in float32. Differentiable.

    As in PyTorch, a row is NaN if it holds NaN or +inf, or only -inf.
    """
    return _SOFTMAX((x,), (dim,))[0]


def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`x - log Σ exp(x)` along `dim`, computed in float32. Differentiable.

    As in PyTorch, a row is NaN if it holds NaN or +inf, or only -inf.
    """
    return _LOG_SOFTMAX((x,), (dim,))[0]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The loss `-log_softmax(logits)[target]`, with no copy in float32. Differentiable.

    Args:
        logits: `[N, C]`, `[C]` or `[N, C, ...]`. As in PyTorch, the classes are dimension 1, so
            flatten a language model's `[B, S, C]` first.
        target: a class for each row, int32 or int64.
        ignore_index: rows with this target have no loss and no gradient, whatever they hold.
        reduction: `"mean"` over the rows not ignored, which is NaN for none; `"sum"`; or `"none"`.
        out_dtype: `logits`' dtype, which is the default, or float32, the default under autocast.
    """
    if out_dtype is None and _under_autocast(logits):
        out_dtype = torch.float32
    return _CROSS_ENTROPY((logits, target), (ignore_index, reduction, out_dtype))[0]


def _under_autocast(x: Tensor) -> bool:
    eligible = isinstance(x, Tensor) and x.dtype != torch.float64 and not x.is_meta
    return eligible and torch.is_autocast_enabled(x.device.type)


def reduce(x: Tensor, kind: str, dim: int = -1, keepdim: bool = False) -> Tensor:
    """Reduce one dimension, in float32. Differentiable.

    Args:
        kind: `"sum"`, `"mean"`, `"max"` or `"min"`. As in `torch.amax` and `torch.amin`, NaN wins,
            and ties share the gradient equally.
        keepdim: leave the dimension in place, with size 1.
    """
    return _REDUCE((x,), (kind, dim, keepdim))[0]


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, computed in float32. Differentiable.

    Args:
        gate, up: of one shape and dtype. They may be the halves of a fused projection.
        activation: `"relu"`, `"silu"`, `"gelu"` or `"gelu_tanh"`.
    """
    return _GATED_ACTIVATION((gate, up), (activation,))[0]


class RopeOp(_Op):
    """`tileops.functional.rope` with its option bound."""

    def __init__(self, *, interleaved: bool = False) -> None:
        super().__init__(rope, interleaved=interleaved)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return self._call(x=x, cos=cos, sin=sin)


class RMSNormOp(_Op):
    """`tileops.functional.rms_norm` with its options bound."""

    def __init__(self, eps: float = 1e-6, *, weight_offset: float = 0.0) -> None:
        super().__init__(rms_norm, eps=eps, weight_offset=weight_offset)

    def __call__(self, x: Tensor, weight: Tensor | None = None) -> Any:
        return self._call(x=x, weight=weight)


class AddRMSNormOp(_Op):
    """`tileops.functional.add_rms_norm` with its options bound."""

    def __init__(self, eps: float = 1e-6, *, weight_offset: float = 0.0) -> None:
        super().__init__(add_rms_norm, eps=eps, weight_offset=weight_offset)

    def __call__(self, x: Tensor, residual: Tensor, weight: Tensor | None) -> Any:
        return self._call(x=x, residual=residual, weight=weight)


class GatedRMSNormOp(_Op):
    """`tileops.functional.gated_rms_norm` with its options bound."""

    def __init__(
        self,
        eps: float = 1e-6,
        *,
        activation: str = "silu",
        gate_first: bool = False,
        group_size: int | None = None,
    ) -> None:
        super().__init__(
            gated_rms_norm,
            eps=eps,
            activation=activation,
            gate_first=gate_first,
            group_size=group_size,
        )

    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Any:
        return self._call(x=x, gate=gate, weight=weight)


class LayerNormOp(_Op):
    """`tileops.functional.layer_norm` with its option bound."""

    def __init__(self, eps: float = 1e-5) -> None:
        super().__init__(layer_norm, eps=eps)

    def __call__(self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Any:
        return self._call(x=x, weight=weight, bias=bias)


class SoftmaxOp(_Op):
    """`tileops.functional.softmax` with its option bound."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(softmax, dim=dim)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class LogSoftmaxOp(_Op):
    """`tileops.functional.log_softmax` with its option bound."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(log_softmax, dim=dim)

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
            cross_entropy,
            ignore_index=ignore_index,
            reduction=reduction,
            out_dtype=out_dtype,
        )

    def __call__(self, logits: Tensor, target: Tensor) -> Any:
        return self._call(logits=logits, target=target)


class ReduceOp(_Op):
    """`tileops.functional.reduce` with its options bound."""

    def __init__(self, kind: str, dim: int = -1, keepdim: bool = False) -> None:
        super().__init__(reduce, kind=kind, dim=dim, keepdim=keepdim)

    def __call__(self, x: Tensor) -> Any:
        return self._call(x=x)


class GatedActivationOp(_Op):
    """`tileops.functional.gated_activation` with its option bound."""

    def __init__(self, activation: str = "silu") -> None:
        super().__init__(gated_activation, activation=activation)

    def __call__(self, gate: Tensor, up: Tensor) -> Any:
        return self._call(gate=gate, up=up)
