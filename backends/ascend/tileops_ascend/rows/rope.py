"""`rope`."""

import math

from tileops.backend import Config, Steps, View
from tileops_ascend.operands import (
    dense,
    dtype_name,
    in_rows,
    matrix,
    reshaped,
)
from tileops_ascend.rows.tiles import VectorKernel, program


class Rope(VectorKernel):
    name = "vector_rope"
    arguments = ("x", "cos", "sin", "interleaved", "inverse")

    def steps(self, config: Config, step: Steps) -> None:
        x, cos, sin = self.inputs.values()
        (*tokens, heads, dim), pairs = x.shape, cos.shape[-1]
        batch, length = math.prod(tokens[:-1]), math.prod(tokens[-1:])

        def by_token(angles: View) -> View:
            angles = angles if angles.stride[-1] == 1 else dense(step, angles)
            return reshaped(step, angles.expand((*tokens, pairs)), batch, length, pairs)

        dtypes = {"dtype": dtype_name(x.dtype), "table_dtype": dtype_name(cos.dtype)}
        x = in_rows(step, reshaped(step, x, batch, length, heads, dim))
        tensors = {"x": x, "cos": by_token(cos), "sin": by_token(sin)}
        step.launch(
            program("rope:rope", **dtypes, interleaved=self.options["interleaved"]),
            **(tensors | matrix("x", x) | matrix("out", self.outputs["out"])),
            **{f"{name}_batch": view.stride[0] for name, view in tensors.items()},
            **{f"{name}_token": view.stride[1] for name, view in tensors.items()},
            batch=batch,
            length=length,
            heads=heads,
            dim=dim,
            pairs=pairs,
            direction=-1.0 if self.options["inverse"] else 1.0,
        )
