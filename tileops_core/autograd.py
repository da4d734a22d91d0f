"""Reverse-mode gradients from a spec, for eager calls and registered ops alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from tileops_core.errors import UnsupportedError
from tileops_core.plan import Plan
from tileops_core.selection import Selection
from tileops_core.spec import Backward, Options, Output, Spec, Tensors

RunByName = Callable[..., tuple[Tensor, ...]]


@dataclass(slots=True)
class Context:
    """The forward call, less its tensors. Not a tuple, which `torch.func` would take apart."""

    spec: Spec
    options: Options
    selection: Selection
    run: RunByName


def save(
    ctx: Any, context: Context, tensors: Tensors, outputs: Tensors, needs_grad: tuple[bool, ...]
) -> None:
    ctx.forward_call, spec = context, context.spec
    if spec.saves_outputs:
        ctx.set_materialize_grads(False)
        tensors = (*tensors, *outputs)
    ctx.described, kept = {}, [*tensors]
    unsaved = spec.unsaved(context.options)
    if unsaved or spec.saved_only_for or spec.saved_only_beside:
        places = _places(spec)
        for name in unsaved:
            if (tensor := tensors[places[name]]) is not None:
                ctx.described[places[name]] = Output(tensor.shape, tensor.dtype)
            kept[places[name]] = None
        for name, users in spec.saved_only_for.items():
            if not any(needs_grad[places[user]] for user in users):
                kept[places[name]] = None
        for name, other in spec.saved_only_beside.items():
            if tensors[places[other]] is None:
                kept[places[name]] = None
    ctx.save_for_backward(*kept)


@cache
def _places(spec: Spec) -> Mapping[str, int]:
    return {name: index for index, name in enumerate((*spec.tensor_names, *spec.outputs))}


def _needed(spec: Spec, needs_grad: tuple[bool, ...]) -> frozenset[str]:
    return frozenset(compress(spec.tensor_names, needs_grad))


def backward(ctx: Any, grads: tuple[Tensor, ...], needs_grad: tuple[bool, ...]) -> Tensors:
    """One gradient, or None, for each tensor of the forward call."""
    call: Context = ctx.forward_call
    spec = call.spec
    if spec.saves_outputs and all(grad is None for grad in grads):
        return (None,) * len(spec.tensor_names)
    saved, count = ctx.saved_tensors, len(spec.tensor_names)
    if ctx.described:
        saved = tuple([ctx.described.get(place, tensor) for place, tensor in enumerate(saved)])
    arguments, needed = spec.named(saved[:count], call.options), _needed(spec, needs_grad)
    found: Mapping[str, Tensor]
    if refused := spec.without_gradient(arguments):
        given = [grad for grad in grads if grad is not None]
        with torch.no_grad():  # Or `torch.func` would fail first, with an error of its own.
            found = {n: _missing_gradient(given, arguments[n], refused) for n in needed}
    else:
        assert spec.gradients is not None
        outputs = dict(zip(spec.outputs, saved[count:], strict=True)) if spec.saves_outputs else {}
        run = partial(call.run, call.selection)
        found = spec.gradients(Backward(arguments, outputs, grads, needed, run))
    return tuple([found[name] if name in needed else None for name in spec.tensor_names])


# An op, not a plain raise: torch.compile traces a backward pass that may never run.
@torch.library.custom_op("tileops::missing_gradient", mutates_args=())
def _missing_gradient(grads: list[Tensor], like: Tensor, op: str) -> Tensor:
    raise UnsupportedError(
        f"{op} has no backward pass; detach its inputs or call it under torch.no_grad()"
    )


@_missing_gradient.register_fake
def _(grads: list[Tensor], like: Tensor, op: str) -> Tensor:
    return torch.empty_like(like)


def refuse_gradients_through(target: Tensor, sources: Tensors, op: str) -> None:
    """Before `op` writes `sources` into `target`: make a backward pass that reaches it raise."""
    tracked = [t for t in sources if t is not None and t.requires_grad]
    if torch.is_grad_enabled():
        for source in tracked:
            target[:0].add_(_DeadEnd.apply(source, op))  # Changes the history, and no value.


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, op: str) -> Tensor:
        ctx.shape, ctx.op = source.shape, op
        return source.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        return _missing_gradient(list(grads), grads[0], ctx.op).expand(ctx.shape), None


class TileOpsFunction(torch.autograd.Function):
    """Records an eager call at a quarter of the registered op's cost."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, context: Context, *tensors: Tensor | None) -> Tensors:
        outputs = plan.run(tensors)
        save(ctx, context, tensors, outputs, ctx.needs_input_grad[2:])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        return None, None, *backward(ctx, grads, ctx.needs_input_grad[2:])


class TransformableFunction(torch.autograd.Function):
    """The slower form that `torch.func` requires, and that a registered op's autograd lacks."""

    generate_vmap_rule = True

    @staticmethod
    def forward(op: Callable[..., Tensors], context: Context, *tensors: Tensor | None) -> Tensors:
        return op(tensors, context.options, context.selection)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        save(ctx, inputs[1], inputs[2:], output, ctx.needs_input_grad[2:])

    backward = staticmethod(TileOpsFunction.backward)


# `Function.apply` would first look for transforms, as the operator has already done.
record: Callable[..., Any] = super(torch.autograd.Function, TileOpsFunction).apply  # type: ignore
