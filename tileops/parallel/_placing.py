"""Place tensors on a device mesh."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    distribute_tensor,
)


def placed(x: Tensor, mesh: DeviceMesh, placement: Placement) -> DTensor:
    return x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [placement])


def shared(x: DTensor) -> Tensor:
    """All of it, for work of which each rank does a part."""
    return x.full_tensor(grad_placements=[Partial()])


def own_part(name: str, size: int, mesh: DeviceMesh, step: int = 1) -> slice:
    ranks, rank = mesh.size(), mesh.get_local_rank()
    if ranks > 1 and size % (ranks * step):
        raise ValueError(
            f"{name} must be a multiple of {ranks * step} for {ranks} ranks, got {size}"
        )
    return slice(size // ranks * rank, size // ranks * (rank + 1))


def agreed(tensor: Tensor, mesh: DeviceMesh, source: int | None) -> Tensor:
    """The source rank's, on the mesh's device. It travels as bytes, since gloo has no FP8."""
    if not tensor.numel():
        return tensor if tensor.is_meta else tensor.to(mesh.device_type)
    data = tensor.contiguous().view(torch.uint8)
    everywhere = distribute_tensor(data, mesh, [Replicate()], src_data_rank=source)
    return everywhere.to_local().view(tensor.dtype)


def place_parameters(
    module: nn.Module, mesh: DeviceMesh, placement: Callable[[str], Placement], source: int | None
) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        parts = distribute_tensor(parameter, mesh, [placement(name)], src_data_rank=source)
        module.register_parameter(name, nn.Parameter(parts, parameter.requires_grad))
