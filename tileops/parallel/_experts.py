"""Styles that split the `experts` of an `MoE` or of a patched model, quantised or not."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, parallel

from tileops.layers._frozen import BLOCK
from tileops.layers._moe import Experts
from tileops.layers._packed_experts import PackedExperts
from tileops.parallel._placing import agreed, own_part, place_parameters, placed, shared
from tileops_core.specs.experts import mxfp4
from tileops_core.specs.experts.gate import Gate
from tileops_core.specs.experts.gradients import ids_among
from tileops_core.specs.int4.packing import TILE_COLUMNS


class ExpertParallel(parallel.ParallelStyle):
    """Gives each rank an equal number of experts, and adds up their results.

    It is for the `experts` of an `MoE` or of a patched model, quantised or not. Every rank must
    have the same tokens, as between the layers of a tensor-parallel model.
    """

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        _check_experts(self, module)
        count = len(next(iter(module.state_dict().values())))
        own = own_part("the number of experts", count, device_mesh)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, agreed(buffer, device_mesh, self.src_data_rank)[own].clone())
        place_parameters(module, device_mesh, lambda _: Shard(0), self.src_data_rank)
        vars(module)["forward"] = partial(self._forward, module, device_mesh, own)
        return module

    def _forward(
        self, experts: Any, mesh: DeviceMesh, own: slice, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        count = own.stop - own.start
        valid = (ids >= -1) & (ids <= count * mesh.size())  # `moe` is to refuse the others.
        own_ids = ids_among(ids, own.start, count).where(valid, ids)
        return _add_parts(experts, mesh, {}, x, own_ids, weights)


class ExpertTensorParallel(parallel.ParallelStyle):
    """Gives each rank an equal part of every expert's width, and adds up their results.

    It is for the same modules as `ExpertParallel`. Every rank then has the same work, however the
    tokens are routed. A parameter that holds gates and then their partners gains an axis for that,
    as in `[E, 2, I, H]`, since a DTensor's part must be one block.
    """

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        _check_experts(self, module)
        width = _width_of(module)
        own = own_part("the experts' width", width.size, device_mesh, width.step)
        for name, buffer in list(module.named_buffers(recurse=False)):
            part = agreed(buffer, device_mesh, self.src_data_rank)
            setattr(module, name, width.own_part_of(name, part, device_mesh))
        paired = {}
        for name, whole in list(module.named_parameters(recurse=False)):
            if width.runs(name) == 2:
                paired[name] = width.axes[name]
                halves = whole.detach().unflatten(paired[name], (2, -1))
                setattr(module, name, nn.Parameter(halves, whole.requires_grad))
        place_parameters(module, device_mesh, width.placement, self.src_data_rank)
        if isinstance(module, PackedExperts):
            module.narrow_to(own.stop - own.start)
        vars(module)["forward"] = partial(_add_parts, module, device_mesh, paired)
        return module


class _Width(NamedTuple):
    """How the channels between an expert's two products lie in a module's tensors."""

    size: int
    step: int
    """What a rank's share must be a multiple of."""
    axes: dict[str, int]
    """A tensor that is not named is kept whole."""
    gate: Gate

    def runs(self, name: str) -> int:
        """A gate's rows and their partners are cut alike."""
        return 2 if name.startswith("gate_up") and not self.gate.interleaved else 1

    def placement(self, name: str) -> Placement:
        return Shard(self.axes[name] + self.runs(name) - 1) if name in self.axes else Replicate()

    def own_part_of(self, name: str, tensor: Tensor, mesh: DeviceMesh) -> Tensor:
        if (axis := self.axes.get(name)) is None or mesh.size() == 1:
            return tensor
        pieces = tensor.chunk(self.runs(name) * mesh.size(), axis)
        return torch.cat(pieces[mesh.get_local_rank() :: mesh.size()], axis)


def _width_of(module: Any) -> _Width:
    if isinstance(module, PackedExperts):
        size, gate = module.columns[1], Gate(**module.gate_options)
        axes = {"gate_up_proj_blocks": 1, "gate_up_proj_bias": 1, "down_proj_blocks": 2}
        if module.group_sizes is None:
            axes |= {"gate_up_proj_scales": 1, "down_proj_scales": 2}
            return _Width(size, mxfp4.GROUP, axes, gate)
        axes["gate_up_proj_scales"], group = 2, module.group_sizes[1]
        if group == size:  # One scale for each row, which all ranks need.
            return _Width(size, TILE_COLUMNS, axes, gate)
        return _Width(size, math.lcm(TILE_COLUMNS, group), axes | {"down_proj_scales": 1}, gate)
    is_own = isinstance(module, Experts)
    rows, columns = (1, 2) if is_own or not module.transposed else (2, 1)
    axes = dict.fromkeys(("gate_up_proj", "gate_up_proj_scale_inv", "up_proj"), rows)
    axes |= {"gate_up_proj_bias": 1, "down_proj": columns, "down_proj_scale_inv": columns}
    step = BLOCK[1] if is_own and module.fp8 else 1
    gate = Gate() if is_own else module.gate(module)
    return _Width(module.down_proj.shape[columns], step, axes, gate)


def _check_experts(style: parallel.ParallelStyle, module: Any) -> None:
    if "forward" in vars(module):
        reason = "it is split already, or its forward was replaced"
    elif isinstance(module, Experts | PackedExperts):
        return
    else:
        is_patched = getattr(module, "op", None) == "moe"
        reason = module.obstacle(module) if is_patched else "it does not run on `moe`"
    if reason:
        raise TypeError(f"{type(style).__name__} cannot split {type(module).__name__}: {reason}")


def _add_parts(
    experts: Any, mesh: DeviceMesh, paired: dict[str, int], x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """`paired` has the axis of two that each parameter has gained."""
    x, weights = (shared(placed(each, mesh, Replicate())) for each in (x, weights))
    out = experts._mix(x, ids, weights, partial(_own_tensor, experts, paired))
    return placed(out, mesh, Partial()).full_tensor()


def _own_tensor(module: nn.Module, paired: dict[str, int], name: str) -> Any:
    tensor = getattr(module, name)
    if not isinstance(tensor, DTensor):
        return tensor
    if name in paired:
        return tensor.to_local().flatten(paired[name], paired[name] + 1)
    if not tensor.placements[-1].is_replicate():
        return tensor.to_local()
    # Only the last bias is on every rank, and it must count once.
    return shared(tensor) * (tensor.device_mesh.get_local_rank() == 0)
