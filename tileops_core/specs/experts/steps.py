"""The steps of `moe` and of its backward pass, other than its matrix products.

They work on one row for each (token, choice) pair, in order of expert. `places [T, k]` holds each
pair's row, and `offsets [E]` the end of each expert's rows. Skipped pairs lie past the last end.
"""

from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import (
    FLOATS,
    check_axes,
    check_count,
    check_dtype,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Output, Spec
from tileops_core.specs.experts.gate import Gate
from tileops_core.specs.experts.route import check_ids


class MoEDispatch(Spec):
    """Sort the pairs by expert, stably, and give each its token's row of `x`, or 0 if skipped."""

    name = "moe_dispatch"
    outputs = ("rows", "places", "offsets")
    as_given = ("experts",)

    def infer(self, x: Tensor, ids: Tensor, experts: int) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_axes("x", x, ("token", "H"))
        check_ids("ids", ids, x.shape[0])
        check_count("experts", experts, least=1)
        return (
            Output((ids.numel(), x.shape[1]), x.dtype),
            Output(ids.shape, torch.int32),
            Output((experts,), torch.int32),
        )

    def reference(self, x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, ...]:
        keys, order = ids.where((ids >= 0) & (ids < experts), experts).flatten().sort(stable=True)
        rows = x[order // ids.shape[1]].where(keys[:, None] < experts, 0)
        offsets = torch.searchsorted(keys, torch.arange(experts, device=x.device), right=True)
        return rows, order.argsort().view(ids.shape).int(), offsets.int()

    def flops(self, ids: Tensor, **_: Any) -> int:
        return ids.numel()


class MoECombine(Spec):
    """Add up the rows of each token's pairs, each plus its expert's bias and times its weight."""

    name = "moe_combine"
    added = ("bias",)
    as_given = ("offsets",)

    def infer(
        self,
        rows: Tensor,
        places: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Output, ...]:
        _check_rows("rows", rows, offsets, bias, places)
        if weights is not None:
            check_weights(weights, places, rows.dtype)
        return (Output((places.shape[0], rows.shape[1]), rows.dtype),)

    def reference(
        self,
        rows: Tensor,
        places: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        bias: Tensor | None,
    ) -> tuple[Tensor, ...]:
        terms = _biased(rows, offsets, bias)[places]
        terms = terms if weights is None else terms * weights[..., None]
        return (terms.where(places[..., None] < offsets[-1], 0).sum(1).to(rows.dtype),)

    def flops(self, rows: Tensor, **_: Any) -> int:
        return 2 * rows.numel()


class MoEGate(Spec):
    """A `Gate` on each row plus its expert's bias, or 0 for a skipped pair."""

    name = "moe_gate"
    as_given = ("offsets",)

    def infer(
        self,
        rows: Tensor,
        offsets: Tensor,
        bias: Tensor | None = None,
        activation: str = "silu",
        gated: bool = True,
        interleaved: bool = False,
        limit: float | None = None,
        slope: float = 1.0,
        offset: float = 0.0,
    ) -> tuple[Output, ...]:
        _check_rows("rows", rows, offsets, bias)
        gate = Gate(activation, gated, interleaved, limit, slope, offset)
        gate.check()
        if rows.shape[1] % gate.halves:
            raise ValueError(f"gated rows must have an even width, got {rows.shape[1]}")
        return (Output((rows.shape[0], rows.shape[1] // gate.halves), rows.dtype),)

    def reference(
        self, rows: Tensor, offsets: Tensor, bias: Tensor | None, **gate: Any
    ) -> tuple[Tensor, ...]:
        return (Gate(**gate).apply(_biased(rows, offsets, bias)).where(_live(rows, offsets), 0),)

    def flops(self, rows: Tensor, **_: Any) -> int:
        return 4 * rows.numel()


class MoEGateBackward(Spec):
    """`weighted = weight · moe_gate(gate_up)` for each pair, and given its gradient, those of
    `gate_up` and `weights`. All are 0 for a skipped pair."""

    name = "moe_gate_backward"
    outputs = ("dgate_up", "weighted", "dweights")
    added = ("bias", *Gate._fields[1:])

    def infer(
        self,
        grad: Tensor,
        gate_up: Tensor,
        places: Tensor,
        offsets: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        activation: str = "silu",
        gated: bool = True,
        interleaved: bool = False,
        limit: float | None = None,
        slope: float = 1.0,
        offset: float = 0.0,
    ) -> tuple[Output, ...]:
        gate = Gate(activation, gated, interleaved, limit, slope, offset)
        gate.check()
        _check_rows("grad", grad, offsets, None, places)
        check_same_dtype("gate_up", gate_up, "grad", grad)
        shape = (grad.shape[0], gate.halves * grad.shape[1])
        check_shape("gate_up", gate_up, shape, "twice grad's width" if gated else "grad's")
        _check_rows("gate_up", gate_up, offsets, bias)
        check_weights(weights, places, grad.dtype)
        return tuple(Output(like.shape, like.dtype) for like in (gate_up, grad, weights))

    def reference(
        self,
        grad: Tensor,
        gate_up: Tensor,
        places: Tensor,
        offsets: Tensor,
        weights: Tensor,
        bias: Tensor | None,
        **options: Any,
    ) -> tuple[Tensor, ...]:
        gate, both, live = Gate(**options), _biased(gate_up, offsets, bias), _live(grad, offsets)
        weight = weights.flatten()[places.flatten().argsort(), None]
        dboth, middle = gate.backward(grad, both), gate.apply(both)
        dgate_up, weighted = ((t * weight).where(live, 0).to(t.dtype) for t in (dboth, middle))
        return dgate_up, weighted, (grad * middle).where(live, 0).sum(1)[places]

    def flops(self, grad: Tensor, **_: Any) -> int:
        return 14 * grad.numel()


def _live(rows: Tensor, offsets: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device)[:, None] < offsets[-1]


def _biased(rows: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return rows
    experts = (torch.arange(len(rows), device=rows.device)[:, None] >= offsets[:-1]).sum(1)
    return rows + bias[experts]


def check_weights(weights: Tensor, pairs: Tensor, dtype: torch.dtype) -> None:
    check_dtype("weights", weights, (dtype, torch.float32))
    check_shape("weights", weights, tuple(pairs.shape), "one for each id")


def _check_rows(
    name: str, rows: Tensor, offsets: Tensor, bias: Tensor | None, places: Tensor | None = None
) -> None:
    check_dtype("offsets", offsets, (torch.int32,))
    check_axes("offsets", offsets, ("expert",))
    check_count("the length of offsets", offsets.shape[0], least=1)
    check_dtype(name, rows, FLOATS)
    check_axes(name, rows, ("pair", "channel"))
    if places is not None:
        check_dtype("places", places, (torch.int32,))
        check_axes("places", places, ("token", "k"))
        check_shape(name, rows, (places.numel(), rows.shape[1]), "a row for each place")
    if bias is not None:
        check_same_dtype("bias", bias, name, rows)
        check_shape("bias", bias, (offsets.shape[0], rows.shape[1]), "a row for each expert")
