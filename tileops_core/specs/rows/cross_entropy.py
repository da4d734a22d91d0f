"""The cross entropy between logits and class indices, and its backward."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import FLOATS, INDICES, check_choice, check_count, check_dtype, check_shape
from tileops_core.spec import Backward, Options, Output, Spec


class CrossEntropy(Spec):
    """`log Σ exp(logits) - logits[target]` over dimension 1, or over a vector, as in PyTorch.

    An ignored row is not read, and gives 0. A class that does not exist has an infinite loss.
    `lse`, and the `count` of the rows that were reduced, serve only the backward pass.
    """

    name = "cross_entropy"
    outputs = ("out", "lse", "count")
    checked = ("target",)
    saves_outputs = True
    backward_cost = 1.0

    def infer(
        self,
        logits: Tensor,
        target: Tensor,
        ignore_index: int = -100,
        reduction: str = "mean",
        out_dtype: torch.dtype | None = None,
    ) -> tuple[Output, ...]:
        _check(logits, target, ignore_index)
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        if out_dtype not in (None, logits.dtype, torch.float32):
            raise TypeError(f"out_dtype must be {logits.dtype} or torch.float32, got {out_dtype}")
        each = reduction == "none"
        return (
            Output(target.shape if each else (), out_dtype or logits.dtype),
            Output(target.shape, _wide(logits)),
            Output((0,) if each else (), torch.int32),
        )

    def reference(
        self, logits: Tensor, target: Tensor, ignore_index: int, reduction: str, **_: Any
    ) -> tuple[Tensor, ...]:
        counts = target != ignore_index
        rows = _classes_last(logits).where(counts[..., None], 0)
        lse = rows.detach().to(_wide(logits)).logsumexp(-1).where(counts, 0)
        lse = lse.masked_fill(lse == torch.inf, torch.nan)
        exists = (target >= 0) & (target < rows.shape[-1])
        picked = rows.log_softmax(-1).gather(-1, target.where(exists, 0).long()[..., None])
        losses = (-picked[..., 0]).where(exists, torch.inf).where(counts, 0)
        if reduction == "none":
            return losses, lse, target.new_empty(0, dtype=torch.int32)
        total, count = losses.sum(dtype=_wide(logits)), counts.sum(dtype=torch.int32)
        return (total / count if reduction == "mean" else total).to(logits.dtype), lse, count

    def flops(self, logits: Tensor, **_: Any) -> int:
        return 4 * logits.numel()

    def bounds(self, **given: Any) -> Iterable[Bound]:
        target, classes = given["target"], _classes_last(given["logits"]).shape[-1]
        yield Bound("target", target, 0, classes - 1, target.long() != given["ignore_index"])

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return ("out",)  # So that the caller may scale the loss in place.

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        given, grad, outputs = backward.arguments, backward.grads[0], backward.outputs
        (dlogits,) = backward.run(
            "cross_entropy_backward",
            **{name: given[name] for name in ("logits", "target", "ignore_index")},
            grad=outputs["lse"].new_zeros(()) if grad is None else grad,
            lse=outputs["lse"],
            count=outputs["count"] if given["reduction"] == "mean" else None,
        )
        return {"logits": dlogits}


class CrossEntropyBackward(Spec):
    """`(softmax(logits) - one_hot(target)) * grad / count`, and 0 for an ignored row.

    `grad` is a scalar, or has one value for each target. `lse` must be the forward's: it spares
    a kernel one pass over the logits.
    """

    name = "cross_entropy_backward"
    outputs = ("dlogits",)

    def infer(
        self,
        grad: Tensor,
        logits: Tensor,
        target: Tensor,
        lse: Tensor,
        count: Tensor | None = None,
        ignore_index: int = -100,
    ) -> tuple[Output, ...]:
        _check(logits, target, ignore_index)
        check_dtype("grad", grad, (logits.dtype, torch.float32))
        if grad.dim():
            check_shape("grad", grad, tuple(target.shape), "as target")
        check_dtype("lse", lse, (_wide(logits),))
        check_shape("lse", lse, tuple(target.shape), "as target")
        if count is not None:
            check_dtype("count", count, (torch.int32,))
            check_shape("count", count, (), "a scalar")
        return (Output(logits.shape, logits.dtype),)

    def reference(
        self,
        grad: Tensor,
        logits: Tensor,
        target: Tensor,
        lse: Tensor,
        count: Tensor | None,
        ignore_index: int,
    ) -> tuple[Tensor, ...]:
        probabilities = _classes_last(logits).softmax(-1, dtype=lse.dtype)
        return _gradient(probabilities, grad, logits, target, count, ignore_index)

    def from_saved(self, **arguments: Any) -> tuple[Tensor, ...]:
        lse = arguments.pop("lse")
        return _gradient((_classes_last(arguments["logits"]) - lse[..., None]).exp(), **arguments)

    def flops(self, logits: Tensor, **_: Any) -> int:
        return 4 * logits.numel()


def _gradient(
    probabilities: Tensor,
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    count: Tensor | None,
    ignore_index: int,
) -> tuple[Tensor, ...]:
    index, wide = target[..., None], probabilities.dtype
    chosen = torch.arange(probabilities.shape[-1], device=logits.device) == index
    factor = grad.to(wide) / (1 if count is None else count)
    slopes = (probabilities - chosen.to(wide)) * factor[..., None]
    slopes = slopes.where(index != ignore_index, 0).to(logits.dtype)
    return (slopes.movedim(-1, _class_dim(logits)),)


def _class_dim(logits: Tensor) -> int:
    return min(logits.dim() - 1, 1)


def _classes_last(logits: Tensor) -> Tensor:
    return logits.movedim(_class_dim(logits), -1)


def _wide(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def _check(logits: Tensor, target: Tensor, ignore_index: int) -> None:
    check_dtype("logits", logits, FLOATS)
    check_dtype("target", target, INDICES)
    dim = _class_dim(logits)
    if dim < 0 or logits.shape[dim] == 0:
        raise ValueError(
            f"logits must be [C] or [N, C, ...] with at least one class, got {list(logits.shape)}"
        )
    meaning = "logits' shape without the classes, which are dimension 1; flatten [B, S, C] logits"
    check_shape("target", target, (*logits.shape[:dim], *logits.shape[dim + 1 :]), meaning)
    check_count("ignore_index", ignore_index, -(2**63))
