"""Run an op on DTensors: place them as its rule allows, and call it on the local shards.

`register_sharding` would not do: it judges each mesh dimension alone, while heads must divide by
all of them together, and its cache can overlook options such as `activation`.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tileops_core.errors import UnsupportedError
from tileops_core.selection import Selection
from tileops_core.sharding import LOCAL_OPS
from tileops_core.sharding.layout import Layout, PlacedInput, lay_out
from tileops_core.spec import Options, Spec, Tensors
from tileops_core.torch_private import dispatch_mode_count

_MAX_LAYOUTS = 1024
_layouts: dict[tuple[Any, ...], Layout] = {}


@torch.compiler.allow_in_graph
def run_sharded(
    op: str, tensors: Tensors, options: Options, selection: Selection
) -> tuple[Tensor, ...]:
    (spec, run), options = LOCAL_OPS[op], tuple(map(_concrete, options))
    if spec.sharding is None:
        raise UnsupportedError(
            f"{op} has no sharding rule, so it cannot take a DTensor; pass it the tensors' "
            "to_local() or full_tensor()"
        )
    mesh, inputs = _on_one_mesh(spec, tensors)
    placed_inputs, placed_outputs = _layout(spec, mesh, inputs, options)
    shards = {name: _shard(x, placed_inputs[name]) for name, x in inputs.items()}
    results = run(tuple(map(shards.get, spec.tensor_names)), options, selection)
    return tuple(
        DTensor.from_local(result, mesh, placements, shape=shape, stride=stride)
        for result, (placements, shape, stride) in zip(results, placed_outputs, strict=True)
    )


def _concrete(option: Any) -> Any:
    """Fix the symbols that the registered op's schema would fix: floats, and pairs of ints."""
    if isinstance(option, tuple | list):
        return tuple(int(n) if isinstance(n, torch.SymInt) else n for n in option)
    return float(option) if isinstance(option, torch.SymFloat) else option


def _on_one_mesh(spec: Spec, tensors: Tensors) -> tuple[DeviceMesh, dict[str, DTensor]]:
    given = dict(zip(spec.tensor_names, tensors, strict=True))
    first, mesh = next((n, x.device_mesh) for n, x in given.items() if isinstance(x, DTensor))
    if mesh.get_coordinate() is None:
        raise ValueError(f"{first} is on {mesh}, which this rank is not part of")
    inputs = {}
    for name, x in given.items():
        if x is None:
            continue
        if not isinstance(x, DTensor):
            if name not in spec.may_be_plain and x.dim() > 0:
                raise TypeError(
                    f"{first} is a DTensor and {name} is not; say how {name} is spread over the "
                    "ranks with DTensor.from_local or distribute_tensor"
                )
            x = DTensor.from_local(x, mesh)
        if x.device_mesh != mesh:
            raise ValueError(
                f"{name} is on {x.device_mesh} and {first} is on {mesh}; "
                "all DTensors must be on one mesh"
            )
        inputs[name] = x
    return mesh, inputs


def _layout(
    spec: Spec, mesh: DeviceMesh, inputs: Mapping[str, DTensor], options: Options
) -> Layout:
    def find() -> Layout:
        tensors = tuple(map(inputs.get, spec.tensor_names))
        outputs = dict(zip(spec.outputs, spec.validate(tensors, options), strict=True))
        assert spec.sharding is not None
        labels = spec.sharding(**spec.named(tensors, options))
        return lay_out(labels, mesh.shape, inputs, outputs)

    if dispatch_mode_count():  # A tracer's sizes may be symbols, which make no key.
        return find()
    key = (spec.name, mesh, options, *((n, x.shape, x.placements) for n, x in inputs.items()))
    if (layout := _layouts.get(key)) is None:
        if len(_layouts) >= _MAX_LAYOUTS:
            _layouts.clear()
        layout = _layouts[key] = find()
    return layout


def _shard(x: DTensor, placed: PlacedInput) -> Tensor:
    if x.placements != placed.placements:  # Even an idle call would reduce a partial gradient.
        pairs = zip(x.placements, placed.grad_placements, strict=True)
        both_partial = any(given.is_partial() and grad.is_partial() for given, grad in pairs)
        x = x.redistribute(placements=placed.placements)
        if both_partial:  # PyTorch 2.10 would call that gradient whole, and not add it up.
            x = x.redistribute(placements=placed.placements)
    shard = x.to_local(grad_placements=placed.grad_placements)
    if dispatch_mode_count():
        _settle_sizes(x, shard)
    if any(x.device_mesh.get_local_rank(index) > 0 for index in placed.added_along):
        return _AddedElsewhere.apply(shard)
    return shard


def _settle_sizes(x: DTensor, shard: Tensor) -> None:
    """Guard now on what tracing DTensor's backward will find out about symbolic sizes.

    If one turns into a constant only then, AOTAutograd garbles the graph's DTensor outputs.
    """
    for dim, size in enumerate(x.shape):
        along = zip(x.device_mesh.shape, x.placements, strict=True)
        parts = math.prod(ranks for ranks, placement in along if placement.is_shard(dim))
        if parts > 1 and size - (parts - 1) * ((size + parts - 1) // parts) < 2:
            int(size)  # The last shard has 0 or 1 elements, which are never symbols.
        bool(size == parts * shard.shape[dim])


class _AddedElsewhere(torch.autograd.Function):
    """Zeros, with the gradient of what they replace. Dividing among the ranks would round."""

    @staticmethod
    def forward(ctx: Any, addend: Tensor) -> Tensor:
        return torch.zeros_like(addend)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]
