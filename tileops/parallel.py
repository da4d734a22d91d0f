"""Styles for PyTorch's `parallelize_module` that split quantised layers, and experts.

Packed weights are no DTensors. Each rank is left with a smaller layer of the same kind, and only
its input, its output and its parameters are placed.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    parallel,
)

from tileops.layers._frozen import BLOCK
from tileops.layers._moe import Experts
from tileops.layers._packed_experts import PackedExperts
from tileops.layers._quantized import FP8Linear, Int4Linear, QuantizedLinear
from tileops.layers._sizes import check_width
from tileops.quant import Int4Weight
from tileops_core.specs.experts.gradients import ids_among
from tileops_core.specs.int4 import packing

__all__ = ["ColwiseParallel", "ExpertParallel", "RowwiseParallel"]

_OUTPUTS, _INPUTS = 0, 1
_FEATURES = ("out_features", "in_features")


class ColwiseParallel(parallel.ColwiseParallel):
    """PyTorch's style, which also splits the outputs of an `FP8Linear` or an `Int4Linear`."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, QuantizedLinear):
            return super()._apply(module, device_mesh)
        _split(module, device_mesh, _OUTPUTS, self.src_data_rank)
        vars(module)["forward"] = partial(self._forward, module, device_mesh)
        return module

    def _forward(self, layer: QuantizedLinear, mesh: DeviceMesh, x: Tensor) -> Tensor:
        x = _shared(_placed(x, mesh, self.input_layouts[0]))
        check_width(x, layer.in_features)
        out = layer._product(x, None if layer.bias is None else layer.bias.to_local())
        return _leave(self, _placed(out, mesh, Shard(-1)))


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's style, which also splits the inputs of an `FP8Linear` or an `Int4Linear`."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, QuantizedLinear):
            return super()._apply(module, device_mesh)
        _split(module, device_mesh, _INPUTS, self.src_data_rank)
        vars(module)["forward"] = partial(self._forward, module, device_mesh)
        return module

    def _forward(self, layer: QuantizedLinear, mesh: DeviceMesh, x: Tensor) -> Tensor:
        placed = _placed(x, mesh, self.input_layouts[0])
        check_width(placed, layer.in_features * mesh.size())
        if (columns := getattr(layer, "columns", None)) is None:
            x = placed.redistribute(placements=[Shard(-1)]).to_local()
        else:  # This rank's groups have columns in every rank's part of the input.
            x = _shared(placed).index_select(-1, columns)
        return _leave(self, _placed(layer._product(x, None), mesh, Partial()), layer.bias)


class ExpertParallel(parallel.ParallelStyle):
    """Gives each rank an equal number of experts, and adds up their results.

    It is for the `experts` of an `MoE` or of a patched model, quantised or not. Every rank must
    have the same tokens, as between the layers of a tensor-parallel model.
    """

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, Experts | PackedExperts):
            is_patched = getattr(module, "op", None) == "moe"
            if reason := module.obstacle(module) if is_patched else "it does not run on `moe`":
                raise TypeError(f"ExpertParallel cannot split {type(module).__name__}: {reason}")
        count = len(next(iter(module.state_dict().values())))
        own = _own_part("the number of experts", count, device_mesh)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _agreed(buffer, device_mesh, self.src_data_rank)[own].clone())
        _place_parameters(module, device_mesh, Shard(0), self.src_data_rank)
        vars(module)["forward"] = partial(self._forward, module, device_mesh, own)
        return module

    def _forward(
        self, experts: Any, mesh: DeviceMesh, own: slice, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        x, weights = (_shared(_placed(each, mesh, Replicate())) for each in (x, weights))
        count = own.stop - own.start
        valid = (ids >= -1) & (ids <= count * mesh.size())  # `moe` is to refuse the others.
        ids = ids_among(ids, own.start, count).where(valid, ids)
        out = experts._mix(x, ids, weights, partial(_own_tensor, experts))
        return _placed(out, mesh, Partial()).full_tensor()


def _own_tensor(module: nn.Module, name: str) -> Any:
    tensor = getattr(module, name)
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _placed(x: Tensor, mesh: DeviceMesh, placement: Placement) -> DTensor:
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [placement])


def _shared(x: DTensor) -> Tensor:
    """All of it, for work of which each rank does a part."""
    return x.full_tensor(grad_placements=[Partial()])


def _leave(style: Any, out: DTensor, bias: Tensor | None = None) -> Tensor:
    placed: Any = out.redistribute(placements=style.output_layouts)
    if bias is not None:
        placed = (placed + bias.to(out.dtype)).redistribute(placements=style.output_layouts)
    return placed.to_local() if style.use_local_output else placed


def _split(layer: QuantizedLinear, mesh: DeviceMesh, axis: int, source: int | None) -> None:
    if layer.mesh is not None:
        raise ValueError(f"this {type(layer).__name__} is split already")
    if isinstance(layer, FP8Linear):
        step = 1 if layer.per_channel else BLOCK[axis]
    else:
        step = packing.GROUP_STEP if axis == _INPUTS else 1
    own = _own_part(_FEATURES[axis], getattr(layer, _FEATURES[axis]), mesh, step)
    state = {name: x for name, x in layer.state_dict().items() if name != "bias"}
    whole = {name: _agreed(x, mesh, source) for name, x in state.items()}
    layer.load_state_dict(whole, strict=False, assign=True)
    if isinstance(layer, Int4Linear):
        _split_int4(layer, axis, own)
    elif isinstance(layer, FP8Linear):
        _split_fp8(layer, axis, own)
    setattr(layer, _FEATURES[axis], own.stop - own.start)
    layer.mesh = mesh
    _place_parameters(layer, mesh, Shard(0) if axis == _OUTPUTS else Replicate(), source)


def _split_fp8(layer: FP8Linear, axis: int, own: slice) -> None:
    start, length = own.start, own.stop - own.start
    if length == layer.weight.shape[axis]:
        return
    layer.weight = layer.weight.narrow(axis, start, length).clone()
    if axis == _OUTPUTS or not layer.per_channel:
        step = 1 if layer.per_channel else BLOCK[axis]
        scales = layer.weight_scale_inv.narrow(axis, start // step, length // step)
        layer.weight_scale_inv = scales.clone()


def _split_int4(layer: Int4Linear, axis: int, own: slice) -> None:
    weight, order = layer.weight, layer.order
    (n, k), size = weight.shape, weight.group_size
    values, words = packing.unpack_codes(layer.codes, n, k), layer.scales[:, :n]
    if axis == _OUTPUTS:
        values, words = values[own], words[:, own]
    else:
        length = own.stop - own.start
        # A group that the cut goes through becomes smaller ones, with the same scale.
        smaller = length if size == k else size if length == k else math.gcd(size, length)
        values = values[:, own]
        words = words[torch.arange(own.start, own.stop, smaller, device=words.device) // size]
        layer.register_buffer("columns", None if order is None else order[own].clone())
        size, order = smaller, None
    scales, zeros = (words & -16).view(torch.float32), words & 15
    layer._hold(Int4Weight._pack(values, scales, zeros, order, size, weight.dtype)._tensors())


def _own_part(name: str, size: int, mesh: DeviceMesh, step: int = 1) -> slice:
    ranks, rank = mesh.size(), mesh.get_local_rank()
    if ranks > 1 and size % (ranks * step):
        raise ValueError(
            f"{name} must be a multiple of {ranks * step} for {ranks} ranks, got {size}"
        )
    return slice(size // ranks * rank, size // ranks * (rank + 1))


def _agreed(tensor: Tensor, mesh: DeviceMesh, source: int | None) -> Tensor:
    """The source rank's, on the mesh's device. It travels as bytes, since gloo has no FP8."""
    if not tensor.numel():
        return tensor if tensor.is_meta else tensor.to(mesh.device_type)
    data = tensor.contiguous().view(torch.uint8)
    placed = distribute_tensor(data, mesh, [Replicate()], src_data_rank=source)
    return placed.to_local().view(tensor.dtype)


def _place_parameters(
    module: nn.Module, mesh: DeviceMesh, placement: Placement, source: int | None
) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        placed = distribute_tensor(parameter, mesh, [placement], src_data_rank=source)
        module.register_parameter(name, nn.Parameter(placed, parameter.requires_grad))
