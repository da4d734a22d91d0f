"""A language model's loss, straight from its last hidden states."""

from typing import Any

import torch
from torch import Tensor

from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS

_LINEAR_CROSS_ENTROPY = OPERATORS["linear_cross_entropy"]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy` of `(hidden @ weight.T + bias) * logit_scale`, in float32. Differentiable.

    Kernels hold at most 1 GiB of logits at a time. For a mean or a sum, this call also does the
    backward pass's products, for the tensors that need a gradient.

    Args:
        hidden: `[T, H]`.
        weight: `[V, H]`. Its gradient is added up in float32.
        target: `[T]`, int32 or int64.
        bias: `[V]`.
        ignore_index, reduction: as in `cross_entropy`.
        softcap: turns each scaled logit `x` into `softcap * tanh(x / softcap)`.
    """
    ahead = torch.is_grad_enabled() and reduction != "none"
    pulls = ahead and _is_trained(hidden), ahead and (_is_trained(weight) or _is_trained(bias))
    options = (ignore_index, reduction, logit_scale, softcap, *pulls)
    return _LINEAR_CROSS_ENTROPY((hidden, weight, target, bias, None), options)[0]


def _is_trained(x: object) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


class LinearCrossEntropyOp(_Op):
    """`tileops.functional.linear_cross_entropy` with its options bound."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        logit_scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__(
            linear_cross_entropy,
            ignore_index=ignore_index,
            reduction=reduction,
            logit_scale=logit_scale,
            softcap=softcap,
        )

    def __call__(
        self, hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None
    ) -> Any:
        return self._call(hidden=hidden, weight=weight, target=target, bias=bias)
