"""A latent layer's attention over its cache, as a single node of a compiled graph.

Which kernels it calls, and how often, depends on the step's counts and lengths. Traced, each
new mix would be a new graph.
"""

import torch
from torch import Tensor

from tileops.layers._handles import ModuleWithHandle, find
from tileops.layers._latent_cache import LatentCacheStep
from tileops.layers._rotary import Rotary
from tileops_core.autograd import refuse_gradients_through
from tileops_core.selection import current_selection, use_backend


def attend_to_cache(
    layer: ModuleWithHandle, x: Tensor, rotary: Rotary, pools: list[Tensor], step: LatentCacheStep
) -> Tensor:
    """What `layer._attend_to_cache` gives."""
    device = x.device.type
    lowered = device != "meta" and torch.is_autocast_enabled(device)
    autocast = torch.get_autocast_dtype(device) if lowered else None
    tensors = [tensor.detach() for tensor in (x, *rotary, *pools)]
    out: Tensor = _attend(tensors, step._handle, layer._handle, autocast, *current_selection())
    refuse_gradients_through(out, (x, *layer.parameters()), "attention over a cache")
    return out


@torch.library.custom_op(
    "tileops::attend_to_latent_cache", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _attend(
    tensors: list[Tensor],
    step: Tensor,
    layer: int,
    autocast: torch.dtype | None,
    backend: str,
    fallback: str | None,
) -> Tensor:
    x, cos, sin, *pools = tensors
    casting = torch.autocast(x.device.type, autocast, enabled=autocast is not None)
    with torch.no_grad(), casting, use_backend(backend, fallback=fallback):
        out: Tensor = find(layer)._attend_to_cache(x, (cos, sin), pools, find(int(step)))
    return out.to(autocast or x.dtype).contiguous()


@_attend.register_fake
def _(
    tensors: list[Tensor],
    step: Tensor,
    layer: int,
    autocast: torch.dtype | None,
    backend: str,
    fallback: str | None,
) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape, dtype=autocast)
