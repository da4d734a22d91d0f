"""The choice of each token's experts, and its backward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import (
    FLOATS,
    INDICES,
    check_axes,
    check_choice,
    check_count,
    check_dtype,
    check_flag,
    check_number,
    check_shape,
)
from tileops_core.spec import Backward, Output, Spec

SCORINGS = ("softmax", "sigmoid")
TINY = 1e-20
"""Added to the sum that renormalises, as DeepSeek-V3 does, so that scores of 0 give no NaN."""


class MoERoute(Spec):
    """Each token's `k` best experts, the best first, and their scores as weights.

    Experts rank by `score + bias`, or with no bias, by logit. With `groups`, only those in the
    `top_groups` runs of experts whose best two `score + bias` add up to the most are ranked. A tie
    goes to the lower index and NaN ranks as -inf, so a token's ids are always distinct experts.
    """

    name = "moe_route"
    # `torch.library.opcheck` fails on any op whose integer output precedes a float one.
    outputs = ("weights", "ids")
    saves_outputs = True

    def infer(
        self,
        logits: Tensor,
        bias: Tensor | None,
        k: int,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
        groups: int = 1,
        top_groups: int = 1,
    ) -> tuple[Output, ...]:
        _check_scoring(logits, scoring, renormalize, scale)
        tokens, experts = logits.shape
        if bias is not None:
            check_dtype("bias", bias, FLOATS)
            check_shape("bias", bias, (experts,), "one for each expert")
        for name, count in (("k", k), ("groups", groups), ("top_groups", top_groups)):
            check_count(name, count, least=1)
        if groups > 1 and (experts % groups or experts < 2 * groups):
            raise ValueError(
                f"groups must divide the {experts} experts into runs of at least 2, got {groups}"
            )
        if top_groups > groups:
            raise ValueError(f"top_groups must be at most groups, {groups}, got {top_groups}")
        eligible = experts // groups * top_groups
        if k > eligible:
            raise ValueError(f"k must be at most the {eligible} experts to choose from, got {k}")
        return Output((tokens, k), torch.float32), Output((tokens, k), torch.int32)

    def reference(
        self,
        logits: Tensor,
        bias: Tensor | None,
        k: int,
        scoring: str,
        renormalize: bool,
        scale: float,
        groups: int,
        top_groups: int,
    ) -> tuple[Tensor, ...]:
        scores = _scores(logits, scoring)
        merit = scores if bias is None else scores + bias
        ranking = _ranking(logits if bias is None else merit)
        if groups > 1:
            size = logits.shape[1] // groups
            best_two = _without_nan(merit).unflatten(1, (groups, size)).topk(2).values.sum(2)
            left_out = _ranking(best_two).argsort() >= top_groups
            ranking = ranking.gather(1, left_out.gather(1, ranking // size).argsort(stable=True))
        ids = ranking[:, :k]
        weights = scores.gather(1, ids)
        if renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + TINY)
        return weights * scale, ids.int()

    def flops(self, logits: Tensor, k: int, **_: Any) -> int:
        return (4 + k) * logits.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Any]:
        grad = backward.grads[0]
        if grad is None:
            return dict.fromkeys(self.tensor_names)
        ids = backward.outputs["ids"]
        (found,) = backward.run("moe_route_backward", grad=grad, ids=ids, **backward.arguments)
        return {"logits": found, "bias": None}


class MoERouteBackward(Spec):
    """The gradient of `moe_route`'s logits, from that of its weights and the ids that it chose."""

    name = "moe_route_backward"
    outputs = ("dlogits",)

    def infer(
        self,
        logits: Tensor,
        grad: Tensor,
        ids: Tensor,
        scoring: str = "softmax",
        renormalize: bool = True,
        scale: float = 1.0,
    ) -> tuple[Output, ...]:
        _check_scoring(logits, scoring, renormalize, scale)
        check_ids("ids", ids, logits.shape[0])
        check_dtype("grad", grad, (torch.float32,))
        check_shape("grad", grad, tuple(ids.shape), "as ids")
        return (Output(logits.shape, logits.dtype),)

    def reference(
        self,
        logits: Tensor,
        grad: Tensor,
        ids: Tensor,
        scoring: str,
        renormalize: bool,
        scale: float,
    ) -> tuple[Tensor, ...]:
        scores = _scores(logits, scoring)
        chosen, grad = scores.gather(1, ids.long()), grad.to(scores.dtype) * scale
        if renormalize:
            total = chosen.sum(1, keepdim=True) + TINY
            grad = (grad - (grad * chosen).sum(1, keepdim=True) / total) / total
        spread = torch.zeros_like(scores).scatter(1, ids.long(), grad)
        if scoring == "sigmoid":
            return (spread * scores * (1 - scores),)
        return (scores * (spread - (grad * chosen).sum(1, keepdim=True)),)

    def flops(self, logits: Tensor, **_: Any) -> int:
        return 6 * logits.numel()


def check_ids(name: str, ids: Tensor, tokens: int) -> None:
    check_dtype(name, ids, INDICES)
    check_axes(name, ids, ("token", "k"))
    check_shape(name, ids, (tokens, ids.shape[1]), "a row for each token")


def _check_scoring(logits: Tensor, scoring: str, renormalize: bool, scale: float) -> None:
    check_dtype("logits", logits, FLOATS)
    check_axes("logits", logits, ("token", "expert"))
    check_choice("scoring", scoring, SCORINGS)
    check_flag("renormalize", renormalize)
    check_number("scale", scale)


def _scores(logits: Tensor, scoring: str) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return wide.softmax(1) if scoring == "softmax" else wide.sigmoid()


def _without_nan(values: Tensor) -> Tensor:
    return values.where(values > -torch.inf, -torch.inf) + 0.0  # The sum has no -0.0.


def _ranking(values: Tensor) -> Tensor:
    return _without_nan(values).argsort(descending=True, stable=True)
