"""The lightning indexer of DeepSeek's sparse attention: how much each token wants each key."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import (
    FLOATS,
    FP8,
    INDICES,
    check_axes,
    check_dtype,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Output, Spec, total_bytes
from tileops_core.specs.attention import rules
from tileops_core.specs.attention.formula import unpaged

# This many products or gathered values exist at a time, so memory follows the result's size.
_VALUES_PER_CHUNK = 1 << 26


class IndexScores(Spec):
    """`k_scale[s] * Σ_h weights[t, h] * relu(q[t, h] · k[s])` for `start[t] <= s < end[t]`, and
    -inf elsewhere.

    With a `block_table`, token `t`'s key `s` is row `s % page` of page `block_table[t, s // page]`.
    """

    name = "index_scores"
    outputs = ("scores",)
    autocast = ("q", "k")
    checked = ("start", "end", "block_table")

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        start: Tensor,
        end: Tensor,
        k_scale: Tensor | None = None,
        block_table: Tensor | None = None,
    ) -> tuple[Output, ...]:
        check_dtype("q", q, (*FLOATS, FP8))
        check_axes("q", q, rules.PACKED)
        tokens, heads, dim = q.shape
        if dim % 16 != 0 or dim == 0:
            raise ValueError(f"q's head size must be a positive multiple of 16, got {dim}")
        check_same_dtype("k", k, "q", q)
        check_axes(
            "k", k, ("key", "channel") if block_table is None else ("page", "row", "channel")
        )
        check_shape("k", k, (*k.shape[:-1], dim), "q's head size")
        rules.check_like(
            Output((tokens, heads), torch.float32), "q's tokens and heads", weights=weights
        )
        rules.check_like(Output(k.shape[:-1], torch.float32), "one for each key", k_scale=k_scale)
        for name, bound in (("start", start), ("end", end)):
            check_dtype(name, bound, INDICES)
            check_shape(name, bound, (tokens,), "one for each token")
        check_token_table(block_table, tokens)
        return (Output((tokens, _capacity(k, block_table)), torch.float32),)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        k, start, end, table = (given[name] for name in ("k", *self.checked))
        yield Bound("start", start, 0, _capacity(k, table))
        yield Bound("end", end, 0, _capacity(k, table))
        if table is not None:
            yield rules.reached_pages(k, table, start, end)

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        start: Tensor,
        end: Tensor,
        k_scale: Tensor | None,
        block_table: Tensor | None,
    ) -> tuple[Tensor, ...]:
        if q.dtype == FP8:  # PyTorch has no plain FP8 product; bfloat16 holds every code.
            q, k = q.bfloat16(), k.bfloat16()
        key = torch.arange(_capacity(k, block_table), device=q.device)
        step = max(1, _VALUES_PER_CHUNK // max(1, len(key) * max(q.shape[1:])))
        parts = []
        for first in range(0, max(len(q), 1), step):
            tokens = slice(first, first + step)
            table = None if block_table is None else block_table[tokens]
            scores = (weights[tokens, :, None] * (q[tokens] @ _seen(k, table).mT).relu()).sum(1)
            if k_scale is not None:
                scores = scores * _seen(k_scale[..., None], table)[..., 0]
            inside = (key >= start[tokens, None]) & (key < end[tokens, None])
            parts.append(scores.where(inside, -torch.inf))
        return (torch.cat(parts),)

    def flops(self, q: Tensor, **given: Any) -> int:
        return 2 * q.shape[1] * q.shape[2] * _pairs(**given)

    def input_bytes(self, **arguments: Any) -> int:
        """Of a pool, only the keys within each token's bounds count."""
        whole = super().input_bytes(**arguments)
        if arguments["block_table"] is None:
            return whole
        pool = total_bytes(arguments["k"], arguments["k_scale"])
        rows = arguments["k"].shape[:2].numel()
        return whole - pool + int(pool // max(rows, 1) * min(_pairs(**arguments), rows))


def check_token_table(block_table: Tensor | None, tokens: int) -> None:
    if block_table is not None:
        check_dtype("block_table", block_table, INDICES)
        check_axes("block_table", block_table, ("token", "max_pages"))
        shape = (tokens, block_table.shape[1])
        check_shape("block_table", block_table, shape, "a row for each token")


def _capacity(k: Tensor, block_table: Tensor | None) -> int:
    return k.shape[0] if block_table is None else k.shape[1] * block_table.shape[1]


def _seen(rows: Tensor, block_table: Tensor | None) -> Tensor:
    return rows if block_table is None else unpaged(rows[:, :, None], block_table)[:, :, 0]


def _pairs(k: Tensor, start: Tensor, end: Tensor, block_table: Tensor | None, **_: Any) -> int:
    keys = _capacity(k, block_table)
    if end.is_meta:
        return len(end) * keys
    return int((end.clamp(0, keys) - start.clamp(0, keys)).clamp_min(0).sum())
