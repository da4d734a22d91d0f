"""Styles that split quantised linear layers."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    parallel,
)

from tileops.layers._frozen import BLOCK
from tileops.layers._quantized import FP8Linear, Int4Linear, QuantizedLinear
from tileops.layers._sizes import check_width
from tileops.parallel._placing import agreed, own_part, place_parameters, placed, shared
from tileops.quant import Int4Weight
from tileops_core.specs.int4 import packing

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
        x = shared(placed(x, mesh, self.input_layouts[0]))
        check_width(x, layer.in_features)
        out = layer._product(x, None if layer.bias is None else layer.bias.to_local())
        return _leave(self, placed(out, mesh, Shard(-1)))


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's style, which also splits the inputs of an `FP8Linear` or an `Int4Linear`."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, QuantizedLinear):
            return super()._apply(module, device_mesh)
        _split(module, device_mesh, _INPUTS, self.src_data_rank)
        vars(module)["forward"] = partial(self._forward, module, device_mesh)
        return module

    def _forward(self, layer: QuantizedLinear, mesh: DeviceMesh, x: Tensor) -> Tensor:
        given = placed(x, mesh, self.input_layouts[0])
        check_width(given, layer.in_features * mesh.size())
        if (columns := getattr(layer, "columns", None)) is None:
            x = given.redistribute(placements=[Shard(-1)]).to_local()
        else:  # This rank's groups have columns in every rank's part of the input.
            x = shared(given).index_select(-1, columns)
        return _leave(self, placed(layer._product(x, None), mesh, Partial()), layer.bias)


def _leave(style: Any, out: DTensor, bias: Tensor | None = None) -> Tensor:
    result: Any = out.redistribute(placements=style.output_layouts)
    if bias is not None:
        result = (result + bias.to(out.dtype)).redistribute(placements=style.output_layouts)
    return result.to_local() if style.use_local_output else result


def _split(layer: QuantizedLinear, mesh: DeviceMesh, axis: int, source: int | None) -> None:
    if layer.mesh is not None:
        raise ValueError(f"this {type(layer).__name__} is split already")
    if isinstance(layer, FP8Linear):
        step = 1 if layer.per_channel else BLOCK[axis]
    else:
        step = packing.GROUP_STEP if axis == _INPUTS else 1
    own = own_part(_FEATURES[axis], getattr(layer, _FEATURES[axis]), mesh, step)
    state = {name: x for name, x in layer.state_dict().items() if name != "bias"}
    whole = {name: agreed(x, mesh, source) for name, x in state.items()}
    layer.load_state_dict(whole, strict=False, assign=True)
    if isinstance(layer, Int4Linear):
        _split_int4(layer, axis, own)
    elif isinstance(layer, FP8Linear):
        _split_fp8(layer, axis, own)
    setattr(layer, _FEATURES[axis], own.stop - own.start)
    layer.mesh = mesh
    place_parameters(layer, mesh, lambda _: Shard(0) if axis == _OUTPUTS else Replicate(), source)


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
