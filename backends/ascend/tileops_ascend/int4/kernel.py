"""`gemm_int4` and `dequantize_int4`.

The cube gets its operands only from global memory. So the vector cores expand a band of the
weight, which is small enough to stay in L2, and the cube then multiplies by it.
"""

import math

from tileops.backend import Config, Steps, View, programs_in
from tileops_ascend.attention.write_cache import WriteCache
from tileops_ascend.experts.pairs import combine
from tileops_ascend.matmul.product import multiply, refusal
from tileops_ascend.operands import (
    FLOATS,
    VECTOR_CORES,
    AscendKernel,
    any_floats,
    ceil_div,
    in_rows,
    matrix,
    reshaped,
)

program = programs_in("tileops_ascend.int4.programs")

BAND_BYTES = 32 << 20
_TILE_ROWS, _TILE_COLUMNS = 16, 512
_PRODUCT_ROWS = 256
_WEIGHT = ("codes", "scales", "order", "n", "k", "group_size")


def _expand(step: Steps, out: View, codes: View, scales: View, group_size: int) -> None:
    (n, k), tiles = out.shape, codes.shape[0]
    size = group_size if group_size < k else ceil_div(k, 16) * 16
    turns = ceil_div(2 * VECTOR_CORES, ceil_div(k, _TILE_COLUMNS))
    step.launch(
        program("dequantize:dequantize"),
        **matrix("codes", in_rows(step, codes)),
        **matrix("scales", in_rows(step, scales)),
        **any_floats(matrix("out", out)),
        n=n,
        k=k,
        group_size=size,
        inverse_size=1 / size,
        band=ceil_div(tiles, turns) * _TILE_ROWS,
    )


class DequantizeInt4(AscendKernel):
    name, arguments = "vector_dequantize_int4", (*_WEIGHT, "dtype")

    def decline(self) -> str | None:
        return None if self.outputs["out"].dtype in FLOATS else "the 910B has no float64"

    def steps(self, config: Config, step: Steps) -> None:
        out, order = self.outputs["out"], self.inputs.get("order")
        stored = step.scratch("stored", out.shape, out.dtype) if order else out
        _expand(
            step, stored, self.inputs["codes"], self.inputs["scales"], self.options["group_size"]
        )
        if order:
            columns = step.scratch("columns", out.mT.shape, out.dtype)
            self.run(
                step, WriteCache, {}, {}, cache=columns[:, None], values=stored.mT, slots=order
            )
            step.copy(out, columns.mT)


class GemmInt4(AscendKernel):
    name, arguments = "cube_gemm_int4", ("a", "bias", *_WEIGHT)

    def decline(self) -> str | None:
        *rows, k = self.inputs["a"].shape
        return super().decline() or refusal(a=(math.prod(rows), k))

    def steps(self, config: Config, step: Steps) -> None:
        inputs, (n, k) = self.inputs, (self.options[name] for name in "nk")
        a, out = reshaped(step, inputs["a"], -1, k), self.outputs["out"].view((-1, n))
        if order := inputs.get("order"):
            columns = step.scratch("columns", a.mT.shape, a.dtype)
            combine(step, columns, a.mT, order[:, None])
            a = columns.mT
        band = max(BAND_BYTES // (2 * k * _PRODUCT_ROWS), 1) * _PRODUCT_ROWS
        weight, bias = step.scratch("weight", (min(band, n), k), a.dtype), inputs.get("bias")
        for first in range(0, n, band):
            rows, part = slice(first, first + band), weight[: n - first]
            codes = inputs["codes"][first // _TILE_ROWS : (first + band) // _TILE_ROWS]
            _expand(step, part, codes, inputs["scales"][:, rows], self.options["group_size"])
            multiply(step, out[:, rows], a, part, bias and bias[rows])
