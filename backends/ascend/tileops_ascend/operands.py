"""Bring tensors to the forms that programs read: in place if possible, and else as copies."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from tileops.backend import Recipe, Steps, View

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
ACTIVATIONS = (None, "relu", "silu", "gelu", "gelu_tanh")
LOWEST = torch.finfo(torch.float32).min
# A copy's pitch has 16 bits on the way to L1. To UB it is counted in bytes, in 31 bits.
L1_PITCH, UB_PITCH = 2**16 - 1, 2**29 - 1
VECTOR_CORES = 48
"""The most that a chip has. Work is cut for that many."""
MOST_COLUMNS = 1 << 24
"""Of a program that counts or numbers them in float32."""


class AscendKernel(Recipe):
    dtypes: ClassVar[tuple[torch.dtype, ...]] = HALVES
    """Those of the first argument."""

    def decline(self) -> str | None:
        dtype = self.inputs[self.arguments[0]].dtype
        if dtype not in self.dtypes:
            return f"it takes {' or '.join(map(dtype_name, self.dtypes))}, not {dtype_name(dtype)}"
        return None

    def run(
        self,
        step: Steps,
        recipe: type[Recipe],
        outputs: Mapping[str, View],
        options: Mapping[str, Any],
        **inputs: View,
    ) -> None:
        """Add another kernel's steps."""
        recipe(self.target, inputs, outputs, options).default_steps(step)


def ceil_div(value: int, size: int) -> int:
    return -(-value // size)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def pitch_of(view: View, axis: int = -2) -> int:
    """The stride of a dimension of size 1 may be anything, but a copy's rows must not overlap."""
    return view.stride[axis] if view.shape[axis] > 1 else view.shape[-1]


def is_dense(view: View) -> bool:
    flat = view.in_place((-1,))
    return flat is not None and 1 in (flat.shape[0], flat.stride[0])


def dense(step: Steps, view: View) -> View:
    return view if is_dense(view) else step.copy_of(view)


def reshaped(step: Steps, view: View, *shape: int) -> View:
    return view.in_place(shape) or step.copy_of(view).view(shape)


def in_rows(step: Steps, view: View, axis: int = -2, longest: int = UB_PITCH) -> View:
    """With contiguous rows, which a copy can step through along `axis`."""
    width = view.shape[-1]
    if (width == 1 or view.stride[-1] == 1) and width <= pitch_of(view, axis) <= longest:
        return view
    return dense(step, view)


def matrix(name: str, view: View, axis: int = -2) -> dict[str, Any]:
    """The arguments of `Program.matrix`."""
    return {name: view, f"{name}_pitch": pitch_of(view, axis)}


def any_floats(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """From the arguments of `Program.matrix` to those of `Program.any_floats`."""
    found = dict(arguments)
    for name, view in arguments.items():
        if isinstance(view, View):
            del found[name]
            found |= {f"{name}_16": view, f"{name}_32": view}
            found[f"{name}_kind"] = FLOATS.index(view.dtype)
    return found


def in_float32(step: Steps, view: View | None) -> View | None:
    """And dense."""
    if view is None:
        return None
    return dense(step, view) if view.dtype == torch.float32 else step.copy_of(view, torch.float32)


def as_matrix(step: Steps, name: str, view: View, width: int) -> dict[str, Any]:
    return matrix(name, in_rows(step, reshaped(step, view, -1, width)))


def output_matrix(
    step: Steps, name: str, view: View, width: int, dtype: torch.dtype | None = None
) -> dict[str, Any]:
    """If its rows are not contiguous or its dtype is another, it is filled after the launch."""
    written = step.write(view, (math.prod(view.shape) // width, width), dtype=dtype)
    assert written is not None
    return matrix(name, written)


def indices(step: Steps, name: str, view: View | None) -> dict[str, Any]:
    """The arguments of `Program.indices`."""
    view, bits = (dense(step, view), 8 * view.dtype.itemsize) if view else (None, 0)
    return {f"{name}_32": view, f"{name}_64": view, f"{name}_bits": bits}
