"""Attention over sequences packed end to end, `[token, head, channel]`, and its backward."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops_core.bounds import Bound, ascending
from tileops_core.checks import INDICES, check_count, check_dtype, check_shape
from tileops_core.spec import HEAD, Labels, Output, Spec
from tileops_core.specs.attention import rules
from tileops_core.specs.attention.base import (
    GRADIENTS,
    AttentionSpec,
    Extent,
    capacity,
    clamped,
    scale_labels,
)
from tileops_core.specs.attention.formula import Formula, decoded, unpaged
from tileops_core.specs.saved import from_saved_out


class AttentionVarlen(AttentionSpec):
    """`attention` on each sequence's rows, `cu_seqlens[b] <= row < cu_seqlens[b + 1]`.

    `kv_len` shortens a sequence's keys. With a `block_table` they are paged instead, and there is
    no `cu_seqlens_k`. A query outside every sequence has no key. `max_seqlen_q` and `max_seqlen_k`
    are hints, which no result depends on.
    """

    name = "attention_varlen"
    added = rules.SCALES
    checked = ("cu_seqlens_q", "cu_seqlens_k", "kv_len", "block_table")
    may_be_plain = ("cu_seqlens_q", "cu_seqlens_k", "kv_len", "block_table")

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor | None = None,
        sinks: Tensor | None = None,
        kv_len: Tensor | None = None,
        block_table: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        max_seqlen_q: int = 0,
        max_seqlen_k: int = 0,
        causal: bool = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        deterministic: bool = False,
    ) -> tuple[Output, ...]:
        if (cu_seqlens_k is None) == (block_table is None):
            raise ValueError(
                "give cu_seqlens_k for packed keys or block_table for paged ones, got "
                + ("neither" if block_table is None else "both")
            )
        rules.check_tensors(q, k, v, sinks, rules.PACKED, paged=block_table is not None)
        check_dtype("cu_seqlens_q", cu_seqlens_q, INDICES)
        if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape[0] == 0:
            raise ValueError(
                f"cu_seqlens_q must have shape [batch + 1], got {list(cu_seqlens_q.shape)}"
            )
        if cu_seqlens_k is not None:
            check_dtype("cu_seqlens_k", cu_seqlens_k, INDICES)
            check_shape("cu_seqlens_k", cu_seqlens_k, tuple(cu_seqlens_q.shape), "as cu_seqlens_q")
        batch = cu_seqlens_q.shape[0] - 1
        rules.check_lengths(batch, kv_len=kv_len)
        rules.check_block_table(block_table, kv_len, batch)
        rules.check_scales(batch, k.shape[-2], q=(q, q_scale), k=(k, k_scale), v=(v, v_scale))
        check_count("max_seqlen_q", max_seqlen_q)
        check_count("max_seqlen_k", max_seqlen_k)
        rules.check_options(causal, scale, window, softcap, deterministic)
        return rules.forward_outputs(q, v)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        cu_seqlens_q, cu_seqlens_k, kv_len, table = (given[name] for name in self.checked)
        k, queries = given["k"], cu_seqlens_q.diff()
        yield ascending("cu_seqlens_q", cu_seqlens_q, len(given["q"]))
        if table is None:
            yield ascending("cu_seqlens_k", cu_seqlens_k, len(k))
            yield Bound("kv_len", kv_len, 0, cu_seqlens_k.diff(), queries > 0)
        else:
            yield Bound("kv_len", kv_len, 0, capacity(k, table), queries > 0)
            first = rules.first_key_seen(kv_len, queries, given["window"])
            yield rules.reached_pages(k, table, first, kv_len)

    def check_hints(self, **given: Any) -> None:
        keys = "cu_seqlens_k" if given["kv_len"] is None else "kv_len"
        for side, source in (("q", "cu_seqlens_q"), ("k", keys)):
            counts = given[source] if source == "kv_len" else given[source].diff()
            hint, longest = given[f"max_seqlen_{side}"], max(counts.tolist(), default=0)
            if hint < longest:
                raise ValueError(
                    f"max_seqlen_{side} must be at least {longest}, the longest length in "
                    f"{source}, got {hint}"
                )

    def reference(self, **arguments: Any) -> tuple[Tensor, ...]:
        results = (formula.forward() for _, formula in _formulas(decoded(arguments)))
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]

    def extents(self, **arguments: Any) -> Sequence[Extent]:
        return [Extent(*(s.stop - s.start for s in span)) for span in _spans(**arguments)]

    def sharding(self, **_: Any) -> Labels:
        by_head = dict.fromkeys(("q", "k", "v", "out", "lse"), (HEAD, None))
        return {**by_head, **scale_labels(None), "sinks": (HEAD,)}


_FORWARD = AttentionVarlen()


class AttentionVarlenBackward(Spec):
    """As `attention_backward`. Rows outside every sequence are padding."""

    name = "attention_varlen_backward"
    outputs = GRADIENTS

    def infer(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        grad_lse: Tensor | None = None,
        sinks: Tensor | None = None,
        kv_len: Tensor | None = None,
        max_seqlen_q: int = 0,
        max_seqlen_k: int = 0,
        causal: bool = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        deterministic: bool = False,
    ) -> tuple[Output, ...]:
        options = (max_seqlen_q, max_seqlen_k, causal, scale, window, softcap, deterministic)
        tensors = (q, k, v, cu_seqlens_q, cu_seqlens_k, sinks, kv_len, None, None, None, None)
        results = _FORWARD.infer(*tensors, *options)
        rules.check_like(results[0], "as the forward's output", grad=grad, out=out)
        rules.check_like(results[1], "as the forward's lse", lse=lse, grad_lse=grad_lse)
        return rules.backward_outputs(q, k, v, sinks)

    def reference(
        self, grad: Tensor, grad_lse: Tensor | None, **arguments: Any
    ) -> tuple[Tensor, ...]:
        dq, dk, dv = (torch.zeros_like(arguments[name]) for name in "qkv")
        dsinks = []
        for (rows, keys), formula in _formulas(arguments):
            own_grad_lse = None if grad_lse is None else grad_lse[None, :, rows]
            *found, share = formula.backward(grad[None, rows], own_grad_lse)
            dq[rows], dk[keys], dv[keys] = (gradient[0] for gradient in found)
            dsinks.append(share)
        return dq, dk, dv, torch.stack(dsinks).sum(0)

    def from_saved(self, **arguments: Any) -> tuple[Tensor, ...]:
        return from_saved_out(_FORWARD, self, arguments)

    def flops(self, **arguments: Any) -> int:
        return int(_FORWARD.backward_cost * _FORWARD.flops(**arguments))


class _Span(NamedTuple):
    """A sequence's rows of `q`, and of `k` or of its own pages."""

    rows: slice
    keys: slice


def _cut(boundaries: Tensor, total: int) -> list[slice]:
    count = len(boundaries) - 1
    even = [total * b // max(count, 1) for b in range(count + 1)]
    return [slice(*ends) for ends in pairwise(accumulate(clamped(boundaries, even, total), max))]


def _spans(
    q: Tensor, k: Tensor, kv_len: Tensor | None, block_table: Tensor | None = None, **given: Any
) -> list[_Span]:
    rows, limit = _cut(given["cu_seqlens_q"], len(q)), capacity(k, block_table)
    if block_table is None:
        rooms = _cut(given["cu_seqlens_k"], limit)
    else:
        rooms = [slice(0, limit)] * len(rows)
    return [
        _Span(own, slice(room.start, min(room.stop, room.start + length)))
        for own, room, length in zip(
            rows, rooms, clamped(kv_len, [limit] * len(rows), limit), strict=True
        )
    ]


def _formulas(arguments: dict[str, Any]) -> Iterator[tuple[_Span, Formula]]:
    """Dense calls that cover `q` in order: the rows before the sequences, each, the rows after."""
    q, k, table = arguments["q"], arguments["k"], arguments.get("block_table")
    # An empty call may be under graph capture, where the lengths cannot be read.
    spans = _spans(**arguments) if q.numel() and k.numel() else []
    start, stop = (spans[0].rows.start, spans[-1].rows.stop) if spans else (0, 0)

    def outside(rows: slice) -> tuple[_Span, Formula]:
        no_keys = {name: arguments[name][:0].flatten(0, -3)[None] for name in "kv"}
        lengths = {"q_len": q.new_zeros(1, dtype=torch.int32), "kv_len": None}
        dense = {"q": q[None, rows], **no_keys, **lengths, **dict.fromkeys(rules.SCALES)}
        return _Span(rows, slice(0)), Formula(**arguments | dense)

    yield outside(slice(start))
    for b, span in enumerate(spans):
        dense: dict[str, Any] = {"q": q[None, span.rows], "kv_len": None}
        for name in "kv":
            source = arguments[name]
            own = source[None] if table is None else unpaged(source, table[b : b + 1])
            dense[name] = own[:, span.keys]
        for name in rules.SCALES:
            if (scale := arguments.get(name)) is not None and scale.dim() == 2:
                dense[name] = scale[b]
        yield span, Formula(**arguments | dense)
    yield outside(slice(stop, None))
