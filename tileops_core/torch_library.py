"""Register a spec as `torch.ops.tileops.<name>`, for compilers, modes and tensor subclasses."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileops_core import autograd
from tileops_core.flop_counter import register_flops
from tileops_core.selection import Selection
from tileops_core.sharding import is_dtensor
from tileops_core.spec import Options, Spec, Tensors

_LIBRARY = torch.library.Library("tileops", "FRAGMENT")
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",  # A plain int would compile a graph for each value.
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    tuple[int, int]: "int[]",
    tuple[int, int] | None: "int[]?",
}


def register(
    spec: Spec,
    launch: Callable[[Tensors, Options, Selection], tuple[Tensor, ...]],
    run_by_name: autograd.RunByName,
) -> Callable[..., tuple[Tensor, ...]]:
    """Define the op. Its last two arguments are the backend and the fallback, so that a
    compiled or exported graph and its backward pass keep the backend they were traced with."""
    tensor_count = len(spec.tensor_names)

    def unpack(arguments: tuple[Any, ...]) -> tuple[Tensors, Options, Selection]:
        options = tuple(tuple(o) if isinstance(o, list) else o for o in arguments[tensor_count:-2])
        return arguments[:tensor_count], options, arguments[-2:]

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
        autograd.save(ctx, context, tensors, _as_tuple(output), ctx.needs_input_grad)

    def backward(ctx: Any, *grads: Tensor) -> Tensors:
        gradients = autograd.backward(ctx, grads, ctx.needs_input_grad)
        return gradients + (None,) * (len(spec.option_names) + 2)

    types = {name: _SCHEMA_TYPES[p.annotation] for name, p in spec.parameters.items()}
    types |= {name: f"Tensor(a{index}!)" for index, name in enumerate(spec.mutates)}
    parameters = [f"{schema_type} {name}" for name, schema_type in types.items()]
    returns = ", ".join(["Tensor"] * len(spec.outputs))
    _LIBRARY.define(
        f"{spec.name}({', '.join(parameters)}, str backend, str? fallback) -> ({returns})",
        tags=(torch.Tag.pt2_compliant_tag,),
    )
    _LIBRARY.impl(spec.name, real, "CompositeExplicitAutograd")
    op = getattr(torch.ops.tileops, spec.name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    register_flops(op.overloadpacket, lambda given: spec.flops(**spec.named(*unpack(given)[:2])))
    if not spec.mutates:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_LIBRARY)

    def call(*arguments: Any) -> tuple[Tensor, ...]:
        if any(is_dtensor(tensor) for tensor in arguments[:tensor_count]):
            from tileops_core.sharding.dtensor import run_sharded

            return run_sharded(spec.name, *unpack(arguments))
        return _as_tuple(op(*arguments))

    return call


def _as_returned(outputs: tuple[Tensor, ...]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs or None


def _as_tuple(returned: Any) -> tuple[Tensor, ...]:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned or ())
