"""Reverse-mode gradients from a spec, for eager calls and registered ops alike."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops_core.errors import UnsupportedError
from tileops_core.plan import Plan
from tileops_core.selection import Selection
from tileops_core.spec import Backward, Options, Spec, Tensors

RunByName = Callable[..., tuple[Tensor, ...]]


class Context(NamedTuple):
    """The forward call, less its tensors."""

    spec: Spec
    options: Options
    selection: Selection
    run: RunByName


def save(ctx: Any, context: Context, tensors: Tensors) -> None:
    ctx.forward_call = context
    ctx.save_for_backward(*tensors)


def backward(ctx: Any, grads: tuple[Tensor, ...], needs_grad: tuple[bool, ...]) -> Tensors:
    """One gradient, or None, for each tensor of the forward call."""
    spec, options, selection, run = ctx.forward_call
    arguments = spec.named(ctx.saved_tensors, options)
    needed = frozenset(n for n, needs in zip(spec.tensor_names, needs_grad, strict=False) if needs)
    if spec.gradients is None:
        found = {
            name: _missing_gradient(list(grads), arguments[name], spec.name) for name in needed
        }
    else:
        found = spec.gradients(Backward(arguments, grads, needed, partial(run, selection)))
    return tuple(found[name] if name in needed else None for name in spec.tensor_names)


# An op, not a plain raise: torch.compile traces a backward pass that may never run.
@torch.library.custom_op("tileops::missing_gradient", mutates_args=())
def _missing_gradient(grads: list[Tensor], like: Tensor, op: str) -> Tensor:
    raise UnsupportedError(
        f"{op} has no backward pass; detach its inputs or call it under torch.no_grad()"
    )


@_missing_gradient.register_fake
def _(grads: list[Tensor], like: Tensor, op: str) -> Tensor:
    return torch.empty_like(like)


class TileOpsFunction(torch.autograd.Function):
    """Records an eager call at a quarter of the registered op's cost."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, context: Context, *tensors: Tensor | None) -> Tensors:
        save(ctx, context, tensors)
        return plan(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        return None, None, *backward(ctx, grads, ctx.needs_input_grad[2:])


record: Callable[..., tuple[Tensor, ...]] = TileOpsFunction.apply
