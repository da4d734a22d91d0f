"""Softmax attention over `[batch, sequence, head, channel]` tensors, and its backward."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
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

_LENGTHS = ("q_len", "kv_start", "kv_len")


class Attention(AttentionSpec):
    """Sequence `b` owns the keys `kv_start[b] <= j < kv_len[b]`. Its query `i < q_len[b]` stands
    at position `kv_len[b] - q_len[b] + i`, which `causal` and `window` are measured from.

    A query with no key gives 0, and an `lse` of -inf or its sink. With a `block_table`, key `j` is
    row `j % page` of page `block_table[b, j // page]`. An FP8 value is its code times its scale.
    A float `bias` is added to the capped score, and a boolean one hides the pairs that are False.
    """

    name = "attention"
    added = ("bias", *rules.SCALES)
    constants = ("bias",)
    kv_cache = ("k", "v")
    spans_cache = ("bias",)
    checked = (*_LENGTHS, "block_table")
    may_be_plain = (*checked, "bias")

    def infer(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
        q_len: Tensor | None = None,
        kv_start: Tensor | None = None,
        kv_len: Tensor | None = None,
        block_table: Tensor | None = None,
        bias: Tensor | None = None,
        q_scale: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        deterministic: bool = False,
    ) -> tuple[Output, ...]:
        rules.check_tensors(q, k, v, sinks, rules.DENSE, paged=block_table is not None)
        rules.check_lengths(q.shape[0], q_len=q_len, kv_start=kv_start, kv_len=kv_len)
        rules.check_block_table(block_table, kv_len, q.shape[0])
        rules.check_bias(bias, q, capacity(k, block_table))
        rules.check_scales(q.shape[0], k.shape[2], q=(q, q_scale), k=(k, k_scale), v=(v, v_scale))
        rules.check_options(causal, scale, window, softcap, deterministic)
        return rules.forward_outputs(q, v)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        q, k, q_len, kv_start, kv_len, table = (given[name] for name in ("q", "k", *self.checked))
        yield Bound("q_len", q_len, 0, q.shape[1])
        attends = None if q_len is None else q_len > 0
        yield Bound("kv_start", kv_start, 0, capacity(k, table), attends)
        yield Bound("kv_len", kv_len, 0, capacity(k, table), attends)
        if table is not None:
            queries = torch.full_like(kv_len, q.shape[1]) if q_len is None else q_len
            first = rules.first_key_seen(kv_len, queries, given["window"])
            first = first if kv_start is None else first.maximum(kv_start)
            yield rules.reached_pages(k, table, first, kv_len)

    def reference(self, block_table: Tensor | None, **arguments: Any) -> tuple[Tensor, ...]:
        arguments = decoded(arguments)
        if block_table is not None:
            arguments |= {name: unpaged(arguments[name], block_table) for name in "kv"}
        results = [Formula(**part).forward() for part in _parts(arguments)]
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def extents(
        self, q: Tensor, k: Tensor, block_table: Tensor | None = None, **given: Any
    ) -> Sequence[Extent]:
        (batch, queries), keys = q.shape[:2], capacity(k, block_table)
        lengths = zip(
            clamped(given["q_len"], [queries] * batch, queries),
            clamped(given["kv_start"], [0] * batch, keys),
            clamped(given["kv_len"], [keys] * batch, keys),
            strict=True,
        )
        return [Extent(q_len, max(end - start, 0)) for q_len, start, end in lengths]

    def sharding(
        self,
        q_len: Tensor | None,
        block_table: Tensor | None,
        causal: bool,
        window: object,
        **_: Any,
    ) -> Labels:
        # A shard of the queries does not know their positions.
        query = "query" if not causal and window is None and q_len is None else None
        keys = ("batch" if block_table is None else None, None, HEAD, None)
        return {
            **dict.fromkeys(("q", "out"), ("batch", query, HEAD, None)),
            **dict.fromkeys(("k", "v"), keys),
            **dict.fromkeys(("q_len", "kv_start", "kv_len"), ("batch",)),
            **scale_labels("batch"),
            "bias": ("batch", HEAD, query, None),
            "sinks": (HEAD,),
            "block_table": ("batch", None),
            "lse": ("batch", HEAD, query),
        }


_FORWARD = Attention()


class AttentionBackward(Spec):
    """The gradients of `attention`, given its `out` and `lse`. With no sinks, `dsinks` is empty.

    Unowned keys and padding queries get 0, whatever they or their rows of `grad` hold. A padding
    query's `lse` is still its sink, so its `grad_lse` counts in `dsinks`.
    """

    name = "attention_backward"
    added_form = staticmethod(rules.wide_heads)
    outputs = GRADIENTS
    added = ("bias",)

    def infer(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_lse: Tensor | None = None,
        sinks: Tensor | None = None,
        q_len: Tensor | None = None,
        kv_start: Tensor | None = None,
        kv_len: Tensor | None = None,
        bias: Tensor | None = None,
        causal: bool = False,
        scale: float | None = None,
        window: tuple[int, int] | None = None,
        softcap: float | None = None,
        deterministic: bool = False,
    ) -> tuple[Output, ...]:
        rules.check_options(causal, scale, window, softcap, deterministic)
        results = _FORWARD.infer(q, k, v, sinks, q_len, kv_start, kv_len, bias=bias)
        rules.check_like(results[0], "as the forward's output", grad=grad, out=out)
        rules.check_like(results[1], "as the forward's lse", lse=lse, grad_lse=grad_lse)
        return rules.backward_outputs(q, k, v, sinks)

    def reference(self, **arguments: Any) -> tuple[Tensor, ...]:
        results = [Formula(**p).backward(p["grad"], p["grad_lse"]) for p in _parts(arguments)]
        *per_sequence, dsinks = zip(*results, strict=True)
        return *map(torch.cat, per_sequence), torch.stack(dsinks).sum(0)

    def from_saved(self, **arguments: Any) -> tuple[Tensor, ...]:
        return from_saved_out(_FORWARD, self, arguments)

    def flops(self, **arguments: Any) -> int:
        return int(_FORWARD.backward_cost * _FORWARD.flops(**arguments))


def _parts(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The call, or each sequence's if it is deterministic: PyTorch's order of summation depends
    on the batch size."""
    batch = len(arguments["q"])
    if not arguments["deterministic"] or batch <= 1:
        yield arguments
        return
    batched = {n: x for n, x in arguments.items() if isinstance(x, Tensor) and n != "sinks"}
    for name in batched.keys() & {"bias", *rules.SCALES}:
        whole = batched[name][(None,) * ((4 if name == "bias" else 2) - batched[name].dim())]
        batched[name] = whole.expand(batch, *whole.shape[1:])
    for b in range(batch):
        yield arguments | {name: tensor[b : b + 1] for name, tensor in batched.items()}
