"""Packed sequences, grouped heads and normalised keys, in terms of the plain recurrence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileops_core.specs.subquadratic import recurrence
from tileops_core.specs.subquadratic.packing import lengths_of

EPSILON = 1e-6
"""What `normalize_qk` adds to a sum of squares."""

Plain = Callable[..., tuple[Tensor, ...]]
"""It gives results for each token, and last one for each sequence."""


def forward(q: Tensor, k: Tensor, normalize_qk: bool = False, **rest: Any) -> tuple[Tensor, ...]:
    q, k = (_spread(x, rest["v"].shape[2], normalize_qk) for x in (q, k))
    return _each_sequence(recurrence.forward, q=q, k=k, **rest)


def backward(
    plain: Plain, q: Tensor, k: Tensor, normalize_qk: bool = False, **rest: Any
) -> tuple[Tensor, ...]:
    spread = {n: _spread(x, rest["v"].shape[2], normalize_qk) for n, x in (("q", q), ("k", k))}
    dq, dk, *others = _each_sequence(plain, **spread, **rest)
    return _folded(dq, q, normalize_qk), _folded(dk, k, normalize_qk), *others


def _normalized(x: Tensor) -> tuple[Tensor, Tensor]:
    """And the factor that does it, both in float32 or wider."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    factor = (wide.square().sum(3, keepdim=True) + EPSILON).rsqrt()
    return wide * factor, factor


def _spread(x: Tensor, heads: int, normalize: bool) -> Tensor:
    x = _normalized(x)[0].to(x.dtype) if normalize else x
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)


def _folded(grad: Tensor, x: Tensor, normalize: bool) -> Tensor:
    """The gradient of what `_spread` was given."""
    if grad.shape[2] != x.shape[2]:
        grad = grad.unflatten(2, (x.shape[2], -1)).sum(3)
    if not normalize:
        return grad
    unit, factor = _normalized(x)
    return (factor * (grad - unit * (unit * grad).sum(3, keepdim=True))).to(x.dtype)


def _each_sequence(plain: Plain, cu_seqlens: Tensor | None, **given: Any) -> tuple[Tensor, ...]:
    if cu_seqlens is None:
        return plain(**given)
    lengths = lengths_of(cu_seqlens, given["q"].shape[1])
    parts = {
        name: x.split(1) if name.endswith("state") else x.split(lengths, 1)
        for name, x in given.items()
        if isinstance(x, Tensor)
    }
    found = [plain(**given | {n: x[i] for n, x in parts.items()}) for i in range(len(lengths))]
    *by_token, by_sequence = zip(*found, strict=True)
    return *(torch.cat(each, 1) for each in by_token), torch.cat(by_sequence)
