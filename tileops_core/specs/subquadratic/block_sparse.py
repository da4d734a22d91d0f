"""Causal attention over selected blocks of keys: the selected branch of NSA."""

from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import (
    INDICES,
    check_axes,
    check_count,
    check_dtype,
    check_number,
    check_shape,
)
from tileops_core.spec import Output, Spec, total_bytes
from tileops_core.specs.attention import rules
from tileops_core.specs.subquadratic.recurrence import scale_of

# This many values are gathered at a time, so memory does not grow with the queries.
_VALUES_PER_CHUNK = 1 << 26


class BlockSparseAttention(Spec):
    """Query `i` stands at `Sk - Sq + i`, and attends over the keys up to there in its blocks.

    An index that names no block is ignored, and a repeated one counts each time. A query with no
    key gives 0.
    """

    name = "block_sparse_attention"
    autocast = ("q", "k", "v")
    checked = ("block_indices",)

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        block_indices: Tensor,
        block_size: int,
        scale: float | None = None,
    ) -> tuple[Output, ...]:
        rules.check_tensors(q, k, v, None, rules.DENSE, paged=False)
        for name, tensor in (("q", q), ("v", v)):
            rules.check_head_size(f"{name}'s", tensor.shape[3], 1, rules.USUAL_HEAD_DIM)
        check_dtype("block_indices", block_indices, INDICES)
        check_axes("block_indices", block_indices, ("batch", "sequence", "key head", "block"))
        lists = (*q.shape[:2], k.shape[2], block_indices.shape[3])
        check_shape("block_indices", block_indices, lists, "a list for each query and key head")
        check_count("block_size", block_size, least=1)
        if scale is not None:
            check_number("scale", scale)
        return rules.forward_outputs(q, v)[:1]

    def reference(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        block_indices: Tensor,
        block_size: int,
        scale: float | None,
    ) -> tuple[Tensor, ...]:
        batch, queries, kv_heads, count = block_indices.shape
        if 0 in (k.shape[1], count):
            return (q.new_zeros(*q.shape[:3], v.shape[3]),)
        size = min(block_size, k.shape[1])
        starts, lengths = _visible(block_indices, k.shape[1], size)
        offsets = torch.arange(size, device=q.device)
        sequence = torch.arange(batch, device=q.device)[:, None, None, None]
        head = torch.arange(kv_heads, device=q.device)[:, None]
        per_query = batch * kv_heads * count * size * max(k.shape[3], v.shape[3])
        step, parts = max(1, _VALUES_PER_CHUNK // max(1, per_query)), []
        for first in range(0, max(queries, 1), step):
            some = slice(first, first + step)
            hidden = (offsets >= lengths[:, some, ..., None]).flatten(3)
            rows = (starts[:, some, ..., None] + offsets).flatten(3).masked_fill(hidden, 0)
            keys, values = (
                x[sequence, rows, head].masked_fill(hidden[..., None], 0) for x in (k, v)
            )
            scores = q[:, some].unflatten(2, (kv_heads, -1)) @ keys.mT * scale_of(q, scale)
            # A query with no key spreads its weight over values of 0.
            hidden = hidden & ~hidden.all(-1, keepdim=True)
            weights = scores.masked_fill(hidden[..., None, :], -torch.inf).softmax(-1)
            parts.append((weights @ values).flatten(2, 3))
        return (torch.cat(parts, 1),)

    def flops(
        self, q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor, block_size: int, **_: Any
    ) -> int:
        pairs = block_indices.numel() * min(block_size, k.shape[1])
        if pairs and not block_indices.is_meta:
            pairs = int(_visible(block_indices, k.shape[1], min(block_size, k.shape[1]))[1].sum())
        return 2 * pairs * (q.shape[2] // k.shape[2]) * (q.shape[3] + v.shape[3])

    def input_bytes(self, **arguments: Any) -> int:
        """A key counts once however many queries select it, and not at all if none does."""
        q, k, v, indices = (arguments[name] for name in self.tensor_names)
        size = min(arguments["block_size"], k.shape[1])
        rows = k.shape[:3].numel()
        if size and not indices.is_meta:
            starts, lengths = (
                x.transpose(1, 2).flatten(2) for x in _visible(indices, k.shape[1], size)
            )
            longest = lengths.new_zeros(*lengths.shape[:2], k.shape[1] // size + 1)
            rows = int(longest.scatter_reduce(2, starts // size, lengths, "amax").sum())
        return int(total_bytes(q, indices) + rows * (k.shape[3] + v.shape[3]) * k.element_size())


def _visible(indices: Tensor, keys: int, size: int) -> tuple[Tensor, Tensor]:
    """Each selected block's first key, and how many of its keys the query sees."""
    known = (indices >= 0) & (indices <= (keys - 1) // size)
    starts = indices.long().where(known, 0) * size
    ends = torch.arange(keys - indices.shape[1], keys, device=indices.device)[:, None, None] + 1
    return starts, (ends - starts).clamp(0, size).where(known, 0)
