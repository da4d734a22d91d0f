"""The kernels that map elements: activations, `add` and `mul`, and their backwards."""

from typing import Any, ClassVar

import torch

from tileops.backend import Config, Steps, View
from tileops_ascend.operands import ACTIVATIONS, as_matrix, output_matrix
from tileops_ascend.rows.tiles import VectorKernel, program, sizes, small_tiles, tiles

COMBINATIONS = (None, "times", "plus")


class _Elements(VectorKernel):
    """Its tensors are `a` and `b`, after `grad` in a backward pass."""

    combination: ClassVar[str | None] = None

    def steps(self, config: Config, step: Steps) -> None:
        inputs, outputs = [*self.inputs.values()], [*self.outputs.values()]
        shape = outputs[0].shape
        # A float32 scalar, or gemm's float32 sums, take the others along.
        dtypes = {view.dtype for view in inputs}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        count, width = sizes(outputs[0]).values()

        def whole(view: View) -> View:
            return (view if view.dtype == dtype else step.copy_of(view, dtype)).expand(shape)

        names: tuple[tuple[str, ...], ...]
        if "grad" in self.inputs:
            launched = program("elementwise:elementwise_backward", **small_tiles(dtype))
            names = ("grad", "a", "b"), ("da", "db")
        else:
            launched = program("elementwise:elementwise", **tiles(dtype, width))
            names = ("a", "b"), ("out",)
        tensors: dict[str, Any] = {}
        for name in (*names[0], *names[1]):  # Those that this op lacks stay None.
            tensors |= {name: None, f"{name}_pitch": width}
        for name, view in zip(names[0], inputs, strict=False):
            tensors |= as_matrix(step, name, whole(view), width)
        for name, view in zip(names[1], outputs, strict=False):
            tensors |= output_matrix(step, name, view, width, dtype)
        step.launch(
            launched,
            **tensors,
            count=count,
            width=width,
            activation=ACTIVATIONS.index(next(iter(self.options.values()), None)),
            combination=COMBINATIONS.index(self.combination),
        )


class Activation(_Elements):
    name, arguments = "vector_activation", ("x", "kind")


class ActivationBackward(_Elements):
    name, arguments = "vector_activation_backward", ("grad", "x", "kind")


class GatedActivation(_Elements):
    name, arguments = "vector_gated_activation", ("gate", "up", "activation")
    combination = "times"


class GatedActivationBackward(_Elements):
    name, arguments = "vector_gated_activation_backward", ("grad", "gate", "up", "activation")
    combination = "times"


class Add(_Elements):
    name, arguments = "vector_add", ("a", "b")
    combination = "plus"


class Mul(_Elements):
    name, arguments = "vector_mul", ("a", "b")
    combination = "times"


class MulBackward(_Elements):
    name, arguments = "vector_mul_backward", ("grad", "a", "b")
    combination = "times"
