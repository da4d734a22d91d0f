"""Register a spec as `torch.ops.tileops.<name>`, for compilers, modes and tensor subclasses."""

from typing import Any

import torch
from torch import Tensor

from tileops_core import autograd
from tileops_core.flop_counter import register_flops
from tileops_core.schema import Schema
from tileops_core.selection import Selection
from tileops_core.sharding import LOCAL_OPS, Run, is_dtensor
from tileops_core.spec import Options, Spec, Tensors

_LIBRARY = torch.library.Library("tileops", "FRAGMENT")


def register(
    spec: Spec,
    launch: Run,
    run: Run,
    run_by_name: autograd.RunByName,
) -> Run:
    """Define the op. Its arguments include the backend and the fallback, so that a compiled or
    exported graph and its backward pass keep the backend that they were traced with. The op itself
    calls `launch`; a call on DTensors gives their shards to `run`."""
    LOCAL_OPS[spec.name] = spec, run
    schema = Schema(spec)
    unpack = schema.unpack

    def needs_grad(ctx: Any) -> tuple[bool, ...]:
        given = dict(zip(schema.names, ctx.needs_input_grad, strict=False))
        return tuple(given.get(name, False) for name in spec.tensor_names)

    def real(*arguments: Any) -> Any:
        return _as_returned(launch(*unpack(arguments)))

    def fake(*arguments: Any) -> Any:
        tensors, options, _ = unpack(arguments)
        outputs = (
            torch.empty(shape, dtype=dtype, device=arguments[0].device, memory_format=order)
            for shape, dtype, order in spec.validate(tensors, options)
        )
        return _as_returned(tuple(outputs))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors, options, selection = unpack(inputs)
        context = autograd.Context(spec, options, selection, run_by_name)
        autograd.save(ctx, context, tensors, _as_tuple(output), needs_grad(ctx))

    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        gradients = autograd.backward(ctx, grads, needs_grad(ctx))
        by_name = dict(zip(spec.tensor_names, gradients, strict=True))
        return tuple(map(by_name.get, schema.names[: len(ctx.needs_input_grad)]))

    _LIBRARY.define(str(schema), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(spec.name, real, "CompositeExplicitAutograd")
    op = getattr(torch.ops.tileops, spec.name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    register_flops(op.overloadpacket, lambda given: spec.flops(**spec.named(*unpack(given)[:2])))
    if not spec.mutates:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)

    def call(tensors: Tensors, options: Options, selection: Selection) -> tuple[Tensor, ...]:
        if any(is_dtensor(tensor) for tensor in tensors):
            from tileops_core.sharding.dtensor import run_sharded

            return run_sharded(spec.name, tensors, options, selection)
        return _as_tuple(op(*schema.pack(tensors, options, selection)))

    return call


def _as_returned(outputs: tuple[Tensor, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs or None


def _as_tuple(returned: Any) -> tuple[Tensor, ...]:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned or ())
