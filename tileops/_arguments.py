"""A few functions bundle tensors that their specs take one by one."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tileops.quant import Int4Experts, MXFP4Weight

_STACKS = ("w_gate_up", "w_down")


def as_scale(scale: Any, beside: Any) -> Any:
    """A Python number as a tensor on the other's device. Anything else is for the spec to judge."""
    if isinstance(scale, Real) and isinstance(beside, Tensor):
        return torch.full((), float(scale), dtype=torch.float32, device=beside.device)
    return scale


def expert_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """`moe`'s 4-bit experts, as its spec takes them."""
    first, second = given["w_gate_up"], given["w_down"]
    if type(first) is not type(second) or not isinstance(first, MXFP4Weight | Int4Experts):
        raise TypeError(
            "w_gate_up and w_down must be two tensors, two MXFP4Weights or two Int4Experts, got "
            f"{type(first).__name__} and {type(second).__name__}"
        )
    if given.get("down_scale") is not None:
        raise ValueError(f"w_scales goes with FP8 experts, got those in {type(first).__name__}")
    found: dict[str, Any] = {"w_gate_up": first._codes, "gate_up_scale": first._scales}
    found |= {"w_down": second._codes, "down_scale": second._scales}
    sizes = (first.group_size, second.group_size) if isinstance(first, Int4Experts) else None
    return found | {"group_sizes": sizes}


def spec_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A function's arguments, with a quantised weight or a pair of scales taken apart."""
    found = dict(arguments)
    if hasattr(found.get("weight"), "_arguments"):
        found |= found.pop("weight")._arguments()
    if (scales := found.pop("w_scales", None)) is not None:
        found["gate_up_scale"], found["down_scale"] = scales
    if "w_down" in found and not all(isinstance(found[name], Tensor) for name in _STACKS):
        found |= expert_arguments(found)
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
