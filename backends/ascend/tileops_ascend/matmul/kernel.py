"""`gemm`: choose the tile, and show each operand as batches of rows."""

import math
from typing import Any

from tileops.backend import Config, Steps, View, programs_in
from tileops_ascend.operands import (
    ACTIVATIONS,
    FLOATS,
    L1_PITCH,
    AscendKernel,
    dense,
    dtype_name,
    in_rows,
    matrix,
    reshaped,
)

program = programs_in("tileops_ascend.matmul.programs")

_FEW_ROWS = 32


def _lies_transposed(view: View) -> bool:
    """Such an operand is read in place, with its flag turned over."""
    return view.stride[-2] == 1 and view.stride[-1] >= view.shape[-2] > 1


class Gemm(AscendKernel):
    name = "cube_gemm"
    arguments = ("a", "b", "bias", "trans_a", "trans_b", "activation", "out_dtype")

    def decline(self) -> str | None:
        for name in "ab":
            view = self.inputs[name]
            if view.shape[-2 if _lies_transposed(view) else -1] > L1_PITCH:
                return f"the rows of {name} are longer than a load into L1 can step, {L1_PITCH}"
        if self.outputs["out"].dtype not in FLOATS:
            return "the 910B has no float64"
        return super().decline()

    def steps(self, config: Config, step: Steps) -> None:
        flipped = {name: _lies_transposed(self.inputs[name]) for name in "ab"}
        trans_a, trans_b = (self.options[f"trans_{name}"] != flipped[name] for name in "ab")
        out, bias, activation = (
            self.outputs["out"],
            self.inputs.get("bias"),
            self.options["activation"],
        )
        *outer, m, n = out.shape
        batches = math.prod(outer)
        if len(self.inputs["b"].shape) == 2 and not trans_a:  # Then the batches are more rows.
            batches, m = 1, batches * m
        # Narrow tiles give few rows more cores to read `b` with.
        tile_m, tile_n = (_FEW_ROWS, 128) if m <= _FEW_ROWS else (128, 256)
        epilogue = bias is not None or activation is not None
        multiply = program(
            "gemm:gemm",
            dtype=dtype_name(self.inputs["a"].dtype),
            out_dtype=dtype_name(out.dtype),
            trans_a=trans_a,
            trans_b=trans_b,
            tile_m=tile_m,
            tile_n=tile_n,
            epilogue=epilogue,
        )
        values: dict[str, Any] = {}
        for name in "ab":
            view = self.inputs[name].mT if flipped[name] else self.inputs[name]
            count = 1 if len(view.shape) == 2 else batches
            view = in_rows(step, reshaped(step, view, count, -1, view.shape[-1]), longest=L1_PITCH)
            values |= {**matrix(name, view), f"{name}_batch": view.stride[0] if count > 1 else 0}
        if epilogue:
            values |= {"bias": bias and dense(step, bias), "biased": bias is not None}
            values["activation"] = ACTIVATIONS.index(activation)
        k = values["a"].shape[1 if trans_a else 2]
        step.launch(multiply, **values, out=out, out_pitch=n, batches=batches, m=m, n=n, k=k)
