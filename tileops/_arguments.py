"""A few functions bundle tensors that their specs take one by one."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor


def as_scale(scale: Any, beside: Any) -> Any:
    """A Python number as a tensor on the other's device. Anything else is for the spec to judge."""
    if isinstance(scale, Real) and isinstance(beside, Tensor):
        return torch.full((), float(scale), dtype=torch.float32, device=beside.device)
    return scale


def spec_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A function's arguments, with a quantised weight or a pair of scales taken apart."""
    found = dict(arguments)
    if hasattr(found.get("weight"), "_arguments"):
        found |= found.pop("weight")._arguments()
    if (scales := found.pop("w_scales", None)) is not None:
        found["gate_up_scale"], found["down_scale"] = scales
    for name in found.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        if "uniform" in found and isinstance(found[name], Tensor):
            found[f"row_{name}"] = found.pop(name)
    first = next(iter(found.values()), None)
    # Only for a cache is `scale` a tensor.
    for name in found.keys() & (
        {"scale"} if "slots" in found else {"q_scale", "k_scale", "v_scale"}
    ):
        found[name] = as_scale(found[name], first)
    return found
