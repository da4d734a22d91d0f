"""Calls on DTensors. The rest is imported at the first: DTensor loads slowly, or may be absent."""

from collections.abc import Callable

from torch import Tensor

from tileops_core.selection import Selection
from tileops_core.spec import Options, Spec, Tensors

Run = Callable[[Tensors, Options, Selection], tuple[Tensor, ...]]

LOCAL_OPS: dict[str, tuple[Spec, Run]] = {}
"""Each op's spec, and what runs it on one rank's shards. A traced graph can hold only the name."""


def is_dtensor(x: object) -> bool:
    return type(x).__name__ == "DTensor"
