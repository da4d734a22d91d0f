"""A model's last linear layer and its cross entropy, which need not hold all of the logits."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tileops_core.bounds import Bound
from tileops_core.checks import (
    FLOATS,
    INDICES,
    check_axes,
    check_choice,
    check_count,
    check_dtype,
    check_flag,
    check_number,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Backward, Options, Output, Spec
from tileops_core.specs.rows.cross_entropy import CrossEntropy

PULLED = ("hidden", "weight", "bias")
_OPTIONS = ("ignore_index", "logit_scale", "softcap")


class LinearCrossEntropy(Spec):
    """The cross entropy of `cap((hidden @ weight.T + bias) * logit_scale)`, in at least float32.

    A backward pass would have to form the logits again, so the forward pass can do its products
    too. Let `slopes` be the gradient of each row's loss by its scaled logits, times its `emphasis`.
    Then `pulls_hidden` asks for `slopes @ weight`, and `pulls_weight` for `slopes.T @ hidden` and,
    with a bias, the sum of the rows of `slopes`. A *pull* that is not asked for is empty.
    """

    name = "linear_cross_entropy"
    outputs = ("out", "count", *(f"{name}_pull" for name in PULLED))
    autocast = PULLED
    checked = ("target",)
    constants = ("emphasis",)
    saves_outputs = True

    def infer(
        self,
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        emphasis: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        logit_scale: float = 1.0,
        softcap: float | None = None,
        pulls_hidden: bool = False,
        pulls_weight: bool = False,
    ) -> tuple[Output, ...]:
        _check_layer(hidden, weight, bias)
        check_dtype("target", target, INDICES)
        check_shape("target", target, (hidden.shape[0],), "one for each row of hidden")
        wide = torch.promote_types(hidden.dtype, torch.float32)
        if emphasis is not None:
            check_dtype("emphasis", emphasis, (torch.float32, wide))
            check_shape("emphasis", emphasis, tuple(target.shape), "as target")
        check_count("ignore_index", ignore_index, -(2**63))
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        check_number("logit_scale", logit_scale)
        if softcap is not None:
            check_number("softcap", softcap)
            if softcap <= 0:
                raise ValueError(f"softcap must be above 0, got {softcap}")
        check_flag("pulls_hidden", pulls_hidden)
        check_flag("pulls_weight", pulls_weight)
        each = reduction == "none"
        pulled = ((hidden, pulls_hidden), (weight, pulls_weight), (bias, pulls_weight))
        return (
            Output(target.shape if each else (), wide),
            Output((0,) if each else (), torch.int32),
            *(Output(x.shape if asked and x is not None else (0,), wide) for x, asked in pulled),
        )

    def reference(
        self, hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, **given: Any
    ) -> tuple[Tensor, ...]:
        wide, cap = torch.promote_types(hidden.dtype, torch.float32), given["softcap"]
        logits = linear(hidden, weight, bias).to(wide) * given["logit_scale"]
        if cap is not None:
            logits = (logits / cap).tanh() * cap
        ignored = given["ignore_index"]
        out, _, count = CrossEntropy().reference(logits, target, ignored, given["reduction"])
        pulls = [hidden.new_empty(0, dtype=wide)] * 3
        if given["pulls_hidden"] or given["pulls_weight"]:
            slopes = _slopes(logits, target, given["emphasis"], ignored, cap).to(hidden.dtype)
        if given["pulls_hidden"]:
            pulls[0] = slopes @ weight
        if given["pulls_weight"]:
            pulls[1:] = slopes.T @ hidden, pulls[2] if bias is None else slopes.sum(0)
        return out, count, *(pull.to(wide) for pull in pulls)

    def flops(self, hidden: Tensor, weight: Tensor, **given: Any) -> int:
        products = 1 + given["pulls_hidden"] + given["pulls_weight"]
        return 2 * products * hidden.shape[0] * weight.numel()

    def bounds(self, **given: Any) -> Iterable[Bound]:
        target, classes = given["target"], given["weight"].shape[0]
        yield Bound("target", target, 0, classes - 1, target.long() != given["ignore_index"])

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return ("out",)  # So that the caller may scale the loss in place.

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        given, needed, outputs = backward.arguments, backward.needed, backward.outputs
        grad, each, emphasis = backward.grads[0], given["reduction"] == "none", None
        if grad is None:
            grad = outputs["hidden_pull"].new_zeros(outputs["out"].shape)
        count = outputs["count"] if given["reduction"] == "mean" else None
        if each:  # The slopes are rounded to 16 bits, so they take only the rows' proportions.
            emphasis = grad.where(given["target"] != given["ignore_index"], 0)
            sizes = torch.cat([emphasis.abs(), grad.new_full((1,), torch.finfo(grad.dtype).tiny)])
            grad = sizes.amax()
            emphasis = emphasis / grad
        wanted = {"pulls_hidden": "hidden" in needed, "pulls_weight": bool(needed - {"hidden"})}
        ready = given["emphasis"] is None and all(given[n] >= w for n, w in wanted.items())
        if each or not ready:
            inputs = {name: given[name] for name in (*PULLED, "target", *_OPTIONS)}
            again = backward.run(self.name, **inputs, emphasis=emphasis, reduction="sum", **wanted)
            outputs = dict(zip(self.outputs, again, strict=True))
        factors = {"grad": grad, "count": count, "logit_scale": given["logit_scale"]}
        return {
            name: backward.run(
                f"{self.name}_backward",
                pull=outputs[f"{name}_pull"],
                **factors,
                dtype=given[name].dtype,
            )[0]
            for name in PULLED
            if name in needed
        }


class LinearCrossEntropyBackward(Spec):
    """`pull * grad * logit_scale / count`, rounded once. A count of 0 is taken as 1."""

    name = "linear_cross_entropy_backward"

    def infer(
        self,
        grad: Tensor,
        pull: Tensor,
        count: Tensor | None = None,
        logit_scale: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> tuple[Output, ...]:
        check_dtype("pull", pull, (torch.float32, torch.float64))
        check_same_dtype("grad", grad, "pull", pull)
        check_shape("grad", grad, (), "a scalar")
        if count is not None:
            check_dtype("count", count, (torch.int32,))
            check_shape("count", count, (), "a scalar")
        check_number("logit_scale", logit_scale)
        if dtype not in (None, *FLOATS):
            raise TypeError(f"dtype must be None or one of {FLOATS}, got {dtype!r}")
        return (Output(pull.shape, dtype or pull.dtype),)

    def reference(
        self, grad: Tensor, pull: Tensor, count: Tensor | None, logit_scale: float, **_: Any
    ) -> tuple[Tensor, ...]:
        return (pull * (grad * logit_scale / (1 if count is None else count.clamp_min(1))),)

    def flops(self, pull: Tensor, **_: Any) -> int:
        return pull.numel()


def _slopes(
    logits: Tensor, target: Tensor, emphasis: Tensor | None, ignored: int, cap: float | None
) -> Tensor:
    chosen = torch.arange(logits.shape[1], device=logits.device) == target[:, None]
    slopes = logits.softmax(-1) - chosen.to(logits.dtype)
    if cap is not None:
        slopes = slopes * (1 - (logits / cap).square())
    if emphasis is not None:
        slopes = slopes * emphasis[:, None]
    return slopes.where(target[:, None] != ignored, 0)


def _check_layer(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_dtype("hidden", hidden, FLOATS)
    if hidden.dim() != 2:
        raise ValueError(
            f"hidden must be [T, H], got shape {list(hidden.shape)}; flatten [B, S, H]"
        )
    check_same_dtype("weight", weight, "hidden", hidden)
    check_axes("weight", weight, ("V", "H"))
    check_shape("weight", weight, (weight.shape[0], hidden.shape[1]), "V and hidden's H")
    if weight.shape[0] == 0:
        raise ValueError(f"weight must have at least one class, got shape {list(weight.shape)}")
    if bias is not None:
        check_same_dtype("bias", bias, "hidden", hidden)
        check_shape("bias", bias, (weight.shape[0],), "V")
