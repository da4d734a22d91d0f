"""A few functions bundle tensors that their specs take one by one."""

from collections.abc import Mapping
from typing import Any


def spec_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A function's arguments, with a quantised weight or a pair of scales taken apart."""
    found = dict(arguments)
    if hasattr(found.get("weight"), "_arguments"):
        found |= found.pop("weight")._arguments()
    if (scales := found.pop("w_scales", None)) is not None:
        found["gate_up_scale"], found["down_scale"] = scales
    return found
