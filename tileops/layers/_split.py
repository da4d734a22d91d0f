"""A projection whose outputs tensor parallelism has split between ranks, by heads."""

import inspect
from typing import Any

from torch import Tensor, nn

from tileops.layers._plain import Forwards, count_hooks
from tileops_core.sharding import is_dtensor
from tileops_core.torch_private import constant_when_compiled


def is_only_split(linear: Any, known: Forwards) -> bool:
    """Whether it would be plain but for PyTorch's `ColwiseParallel`, which adds two hooks."""
    kind = type(linear)
    if known.get(kind) is not kind.forward or "forward" in linear.__dict__:
        return False
    hooks = [*linear._forward_pre_hooks.values(), *linear._forward_hooks.values()]
    if not (is_dtensor(linear.weight) and len(hooks) == count_hooks(linear) == 2):
        return False
    return _is_colwise(hooks[0]) and _is_colwise(hooks[1])


@constant_when_compiled
def _is_colwise(hook: Any) -> bool:
    """Such a hook only calls one of that style's functions."""
    held = inspect.getclosurevars(hook).nonlocals if inspect.isfunction(hook) else {}
    function: Any = getattr(held.get("input_fn") or held.get("output_fn"), "func", None)
    if function is None or not getattr(function, "__module__", "").startswith("torch."):
        return False
    return function.__qualname__.startswith("ColwiseParallel.")


def matrix_of_heads(weight: Any, heads: int, width: int) -> Tensor:
    """`[heads, width, K]`. Of a split weight, that is this rank's rows or else all of them."""
    if is_dtensor(weight):
        is_whole = weight.shape[0] == heads * width
        weight = weight.full_tensor() if is_whole else weight.to_local()
    check_same_heads(heads, weight.shape[0] / width)
    return weight.unflatten(0, (heads, width))


def check_same_heads(queries: int, keys: float) -> None:
    """Attention would take fewer key heads as shared ones."""
    if queries != keys:
        raise ValueError(
            f"the queries have {queries} heads and kv_b_proj gives {keys:g}; under tensor "
            "parallelism, split both or neither"
        )


def shared_by_heads(x: Tensor, linear: nn.Module) -> Tensor:
    """`x`, for this rank's share of the projection's heads. Its gradient is all ranks' sum."""
    if not x.requires_grad:
        return x
    from torch.distributed.tensor import DTensor, Partial, Replicate

    weight: Any = getattr(linear, "weight", None)
    mesh: Any = weight.device_mesh if is_dtensor(weight) else getattr(linear, "mesh", None)
    if mesh is None:
        raise ValueError(f"a {type(linear).__name__} gives only some heads, and has no device mesh")
    mesh = mesh if mesh.ndim == 1 else mesh[mesh.mesh_dim_names[-1]]  # FSDP's axes come first.
    return DTensor.from_local(x, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
