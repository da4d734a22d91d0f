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
    check_choice,
    check_count,
    check_dtype,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Output, Spec
from tileops_core.specs.experts.route import check_ids
from tileops_core.specs.rows.activation_backward import ACTIVATIONS, slope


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
    """Add up the rows of each token's pairs, times their weights if there are any."""

    name = "moe_combine"

    def infer(
        self, rows: Tensor, places: Tensor, offsets: Tensor, weights: Tensor | None = None
    ) -> tuple[Output, ...]:
        _check_rows("rows", rows, places, offsets)
        if weights is not None:
            check_weights(weights, places, rows.dtype)
        return (Output((places.shape[0], rows.shape[1]), rows.dtype),)

    def reference(
        self, rows: Tensor, places: Tensor, offsets: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, ...]:
        terms = rows[places] if weights is None else rows[places] * weights[..., None]
        return (terms.where(places[..., None] < offsets[-1], 0).sum(1).to(rows.dtype),)

    def flops(self, rows: Tensor, **_: Any) -> int:
        return 2 * rows.numel()


class MoEGateBackward(Spec):
    """`weighted = weight · activation(gate) · up` for each pair, and given its gradient, those of
    `gate_up` and `weights`. All are 0 for a skipped pair."""

    name = "moe_gate_backward"
    outputs = ("dgate_up", "weighted", "dweights")

    def infer(
        self,
        grad: Tensor,
        gate_up: Tensor,
        places: Tensor,
        offsets: Tensor,
        weights: Tensor,
        activation: str = "silu",
    ) -> tuple[Output, ...]:
        _check_rows("grad", grad, places, offsets)
        check_same_dtype("gate_up", gate_up, "grad", grad)
        check_shape("gate_up", gate_up, (grad.shape[0], 2 * grad.shape[1]), "twice grad's width")
        check_weights(weights, places, grad.dtype)
        check_choice("activation", activation, ACTIVATIONS)
        return tuple(Output(like.shape, like.dtype) for like in (gate_up, grad, weights))

    def reference(
        self,
        grad: Tensor,
        gate_up: Tensor,
        places: Tensor,
        offsets: Tensor,
        weights: Tensor,
        activation: str,
    ) -> tuple[Tensor, ...]:
        live = torch.arange(len(grad), device=grad.device)[:, None] < offsets[-1]
        weight = weights.flatten()[places.flatten().argsort(), None]
        gate, up = gate_up[:, : grad.shape[1]], gate_up[:, grad.shape[1] :]
        opened = ACTIVATIONS[activation](gate)
        both = torch.cat([grad * up * slope(gate, activation), grad * opened], 1)
        dgate_up, weighted = ((t * weight).where(live, 0).to(t.dtype) for t in (both, opened * up))
        dweights = (grad * opened * up).where(live, 0).sum(1)[places]
        return dgate_up, weighted, dweights

    def flops(self, grad: Tensor, **_: Any) -> int:
        return 14 * grad.numel()


def check_weights(weights: Tensor, pairs: Tensor, dtype: torch.dtype) -> None:
    check_dtype("weights", weights, (dtype, torch.float32))
    check_shape("weights", weights, tuple(pairs.shape), "one for each id")


def _check_rows(name: str, rows: Tensor, places: Tensor, offsets: Tensor) -> None:
    check_dtype("places", places, (torch.int32,))
    check_axes("places", places, ("token", "k"))
    check_dtype("offsets", offsets, (torch.int32,))
    check_axes("offsets", offsets, ("expert",))
    check_count("the length of offsets", offsets.shape[0], least=1)
    check_dtype(name, rows, FLOATS)
    check_axes(name, rows, ("pair", "channel"))
    check_shape(name, rows, (places.numel(), rows.shape[1]), "a row for each place")
