"""Dense attention and its gradients in plain PyTorch. Packed and paged calls reduce to it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops_core.specs.attention.rules import result_dtype

# This many pairs are scored at a time, so memory is linear in the length.
_SCORES_PER_CHUNK = 1 << 25


def reach(causal: bool, window: tuple[int, int] | None, unlimited: int) -> tuple[int, int]:
    """How far a query sees behind and ahead of its position."""
    left, right = (unlimited if side < 0 else min(side, unlimited) for side in window or (-1, -1))
    return left, 0 if causal else right


def unpaged(pool: Tensor, block_table: Tensor) -> Tensor:
    """Each sequence's pages, end to end. An unused entry outside the pool reads as zeros."""
    if len(pool) == 0:
        pool = pool.new_zeros(1, *pool.shape[1:])
    inside = block_table.long().clamp(0, len(pool) - 1)
    return pool[inside].where((inside == block_table)[..., None, None, None], 0).flatten(1, 2)


def decoded(arguments: dict[str, Any]) -> dict[str, Any]:
    """The call with any FP8 codes in the result's dtype, which holds them exactly."""
    dtype = result_dtype(arguments["q"])
    return arguments | {name: arguments[name].to(dtype) for name in "qkv"}


class _Chunk(NamedTuple):
    """Some queries against every key. Scores and weights are `[B, Hkv, group, rows, Sk]`."""

    rows: slice
    scores: Tensor
    weights: Tensor
    sink_weights: Tensor
    lse: Tensor


class Formula:
    """One dense call. Ignores the arguments that do not change the exact result."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        causal: bool,
        scale: float | None,
        window: tuple[int, int] | None,
        softcap: float | None,
        q_len: Tensor | None = None,
        kv_start: Tensor | None = None,
        kv_len: Tensor | None = None,
        bias: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        **_: Any,
    ) -> None:
        batch, queries, heads, dim = q.shape
        keys, kv_heads = k.shape[1:3]

        def bounds(lengths: Tensor | None, default: int, limit: int) -> Tensor:
            given = torch.full((batch,), default, device=q.device) if lengths is None else lengths
            return given.long().clamp(0, limit)[:, None]

        q_end, kv_end = bounds(q_len, queries, queries), bounds(kv_len, keys, keys)
        query, self._key = (torch.arange(count, device=q.device) for count in (queries, keys))
        self._position = kv_end - q_end + query
        self._live = query < q_end
        self._owned = (self._key >= bounds(kv_start, 0, keys)) & (self._key < kv_end)
        self._reach = reach(causal, window, queries + keys)
        self._groups = (kv_heads, heads // kv_heads)
        # Unowned memory may hold NaN, which a weight of 0 would not cancel.
        self._q = self._grouped(q)
        self._k, self._v = (t.where(self._owned[..., None, None], 0) for t in (k, v))
        self._sinks, self._softcap = sinks, softcap
        self._scale = dim**-0.5 if scale is None else scale
        self._score_scales = [scale for scale in (q_scale, k_scale) if scale is not None]
        self._v_scale = v_scale
        if bias is not None:
            bias = bias.expand(batch, heads, queries, keys).unflatten(1, self._groups)
        self._bias = bias
        self._step = max(1, _SCORES_PER_CHUNK // max(1, batch * heads * keys))

    def forward(self) -> tuple[Tensor, ...]:
        outs, lses = [], []
        for chunk in self._chunks():
            weights = chunk.weights.to(self._v.dtype)
            out = torch.einsum("bhgqk,bkhd->bqhgd", weights, self._v)
            if self._v_scale is not None:
                out = (out * torch.atleast_2d(self._v_scale)[:, None, :, None, None]).to(out.dtype)
            outs.append(out.flatten(2, 3))
            lses.append(chunk.lse.flatten(1, 2))
        return torch.cat(outs, 1), torch.cat(lses, 2)

    def backward(self, grad: Tensor, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
        """`dq`, `dk`, `dv` and `dsinks`. The weights are recomputed, since a rounded `out` and a
        float32 `lse` would cap the precision."""
        q, k, v, grad = self._q, self._k, self._v, self._grouped(grad)
        wide = torch.promote_types(q.dtype, torch.float32)
        dq, dk, dv = [], torch.zeros_like(k, dtype=wide), torch.zeros_like(v, dtype=wide)
        dsinks = q.new_zeros(self._groups, dtype=wide)
        for rows, scores, weights, sink_weights, _ in self._chunks():
            dweights = torch.einsum("bqhgd,bkhd->bhgqk", grad[:, rows], v)
            pull = (weights * dweights).sum(-1)
            if grad_lse is not None:
                pull = pull - grad_lse[..., rows].unflatten(1, self._groups)
            dscores = (weights * (dweights - pull[..., None])).where(weights != 0, 0)
            if self._softcap is not None:
                dscores = dscores * (1 - (scores / self._softcap).square())
            dscores = (dscores * self._scale).to(q.dtype)
            dq.append(torch.einsum("bhgqk,bkhd->bqhgd", dscores, k).flatten(2, 3))
            dk = dk + torch.einsum("bhgqk,bqhgd->bkhd", dscores, q[:, rows])
            dv = dv + torch.einsum("bhgqk,bqhgd->bkhd", weights.to(q.dtype), grad[:, rows])
            dsinks = dsinks - (sink_weights * pull).sum((0, 3))
        dsinks = q.new_empty(0) if self._sinks is None else dsinks.flatten().to(self._sinks.dtype)
        return torch.cat(dq, 1), dk.to(k.dtype), dv.to(v.dtype), dsinks

    def _grouped(self, per_query: Tensor) -> Tensor:
        return per_query.where(self._live[..., None, None], 0).unflatten(2, self._groups)

    def _chunks(self) -> Iterator[_Chunk]:
        left, right = self._reach
        for first in range(0, max(self._q.shape[1], 1), self._step):
            rows = slice(first, first + self._step)
            ahead = self._key - self._position[:, rows, None]
            visible = self._live[:, rows, None] & self._owned[:, None]
            visible = visible & (ahead >= -left) & (ahead <= right)
            scores = torch.einsum("bqhgd,bkhd->bhgqk", self._q[:, rows], self._k) * self._scale
            for scale in self._score_scales:
                scores = scores * scale[..., None, None, None]
            if self._softcap is not None:
                scores = self._softcap * torch.tanh(scores / self._softcap)
            yield _Chunk(rows, scores, *self._softmax(scores, visible[:, None, None], rows))

    def _softmax(self, scores: Tensor, visible: Tensor, rows: slice) -> tuple[Tensor, ...]:
        """Finite in value and gradient for rows that see nothing."""
        wide = torch.promote_types(scores.dtype, torch.float32)
        scores = scores.to(wide)
        if self._bias is not None and self._bias.dtype == torch.bool:
            visible = visible & self._bias[..., rows, :]
        elif self._bias is not None:
            scores = scores + self._bias[..., rows, :].to(wide)
        scores = scores.where(visible, -torch.inf)
        if self._sinks is None:
            sink = scores.new_full((), -torch.inf)
        else:
            sink = self._sinks.to(wide).unflatten(0, self._groups)[..., None, None]
        logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
        empty = (logits == -torch.inf).all(-1, keepdim=True)
        logits = logits.where(~empty, 0)
        weights = logits.softmax(-1).where(~empty, 0)
        peak = logits.detach().amax(-1, keepdim=True)  # Or the gradient rounds as coarsely as lse.
        lse = ((logits - peak).logsumexp(-1) + peak[..., 0]).where(~empty[..., 0], -torch.inf)
        return weights[..., :-1], weights[..., -1], lse
