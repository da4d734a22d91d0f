"""The kernels that work row by row."""

import math
from typing import Any

import torch

from tileops.backend import Config, Steps, View, programs_in
from tileops_ascend.operands import (
    ACTIVATIONS,
    FLOATS,
    LOWEST,
    AscendKernel,
    as_matrix,
    dense,
    dtype_name,
    in_rows,
    is_dense,
    matrix,
    reshaped,
)

program = programs_in("tileops_ascend.rows.programs")


def _tiling(dtype: torch.dtype, width: int) -> dict[str, Any]:
    """Tiles of 8192 values, five of which fill UB. A reduction needs at least 8 rows."""
    tile_width = 128 if width <= 256 else 1024
    return {"dtype": dtype_name(dtype), "tile_rows": 8192 // tile_width, "tile_width": tile_width}


class RMSNorm(AscendKernel):
    name = "vector_rms_norm"
    arguments = ("x", "weight", "eps", "weight_offset")
    dtypes = FLOATS

    def steps(self, config: Config, step: Steps) -> None:
        x, weight = self.inputs["x"], self.inputs.get("weight")
        width, weight_dtype = x.shape[-1], dtype_name((weight or x).dtype)
        step.launch(
            program("rms_norm:rms_norm", weight_dtype=weight_dtype, **_tiling(x.dtype, width)),
            **as_matrix(step, "x", x, width),
            **as_matrix(step, "out", self.outputs["out"], width),
            weight=weight and dense(step, weight),
            weighted=weight is not None,
            count=math.prod(x.shape) // width,
            width=width,
            inverse_width=1 / width,
            eps=self.options["eps"],
            weight_offset=self.options["weight_offset"],
        )


class Softmax(AscendKernel):
    name = "vector_softmax"
    arguments = ("x", "dim")
    dtypes = FLOATS

    def steps(self, config: Config, step: Steps) -> None:
        # Along any dimension but the last, the tensors are transposed on the way.
        x, out = (
            v.movedim(self.options["dim"], -1) for v in (self.inputs["x"], self.outputs["out"])
        )
        width = (x.shape or (1,))[-1]
        result = out if is_dense(out) else step.scratch("out_copy", out.shape, out.dtype)
        step.launch(
            program("softmax:softmax", **_tiling(x.dtype, width)),
            **as_matrix(step, "x", x, width),
            **as_matrix(step, "out", result, width),
            count=math.prod(x.shape) // width,
            width=width,
            lowest=LOWEST,
        )
        if result is not out:
            step.copy(out, result)


class GatedActivation(AscendKernel):
    name = "vector_gated_activation"
    arguments = ("gate", "up", "activation")
    dtypes = FLOATS

    def steps(self, config: Config, step: Steps) -> None:
        gate = self.inputs["gate"]
        width = (gate.shape or (1,))[-1]
        step.launch(
            program("gated_activation:gated_activation", **_tiling(gate.dtype, width)),
            **as_matrix(step, "gate", gate, width),
            **as_matrix(step, "up", self.inputs["up"], width),
            **as_matrix(step, "out", self.outputs["out"], width),
            count=math.prod(gate.shape) // width,
            width=width,
            activation=ACTIVATIONS.index(self.options["activation"]),
        )


class Rope(AscendKernel):
    name = "vector_rope"
    arguments = ("x", "cos", "sin", "interleaved", "inverse")
    dtypes = FLOATS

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
