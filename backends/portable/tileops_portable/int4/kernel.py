"""`gemm_int4` and `dequantize_int4`."""

import math
from collections.abc import Sequence
from typing import Any

from tileops.backend import Config, Steps, programs_in
from tileops_portable.authoring import TileKernel, dtype_name, round_up, row_count, vector_of
from tileops_portable.matmul.gemm import ALIGN

program = programs_in("tileops_portable.int4.programs")

# The format that `specs/int4/packing.py` describes.
TILE_ROWS = 16
TILE_COLUMNS = 64
TILE_WORDS = 128


class _Int4Kernel(TileKernel):
    asserts_bounds = True

    def weight(self, step: Steps) -> dict[str, Any]:
        codes, scales = self.inputs["codes"], self.inputs["scales"]
        return {
            "codes": step.read(codes, align=vector_of(codes)),
            "scales": step.read(scales, align=vector_of(scales)),
            "group_size": min(self.options["group_size"], self.options["k"]),
        }


class TiledGemmInt4(_Int4Kernel):
    name = "tiled_gemm_int4"
    arguments = ("a", "codes", "scales", "order", "bias", "n", "k", "group_size")

    def prepare(self) -> None:
        self.m, self.n, self.k = row_count(self.first), self.options["n"], self.options["k"]
        self.static = {"dtype": self.dtype, "has_bias": "bias" in self.inputs}

    def span(self, most: int) -> int:
        """The longest aligned run of columns, up to `most`, that never crosses a group's end."""
        group_size = self.options["group_size"]
        return most if group_size >= self.k else math.gcd(group_size, most)

    def configs(self) -> Sequence[Config]:
        if self.m <= 32:
            return [{"tokens": 16, "rows": 64, "columns": 128, "stages": 3}]
        return [{"tokens": 128, "rows": 64, "columns": 64, "stages": 2}]

    def steps(self, config: Config, step: Steps) -> None:
        static = {**self.static, **config, "span": self.span(config["columns"])}
        step.launch(program("gemm:tiled_gemm_int4", **static), **self.operands(step))

    def operands(self, step: Steps, out_align: int = 1) -> dict[str, Any]:
        """With an `order`, a first launch puts the columns of `a` in it."""
        rows, order = (self.m, self.k), step.read(self.inputs.get("order"))
        if order is None:
            a = step.read(self.first, rows, ALIGN)
        else:
            a = step.scratch("reordered", (self.m, round_up(self.k, ALIGN)), self.first.dtype)
            dtypes = {"dtype": self.dtype, "order_dtype": self.dtype_of("order")}
            reorder = program("gemm:reorder_columns", **dtypes)
            step.launch(reorder, a=step.read(self.first, rows), order=order, out=a)
        return {
            "a": a,
            **self.weight(step),
            "bias": step.read(self.inputs.get("bias")),
            "out": step.write(self.outputs["out"], (self.m, self.n), out_align),
        }


class DequantizeInt4(_Int4Kernel):
    name = "dequantize_int4"
    arguments = ("codes", "scales", "order", "n", "k", "group_size", "dtype")

    def decline(self) -> str | None:
        if (dtype := self.options["dtype"]) not in self.dtypes:
            return f"it gives {' or '.join(map(str, self.dtypes))}, not {dtype}"
        return self.target.refusal()

    def steps(self, config: Config, step: Steps) -> None:
        dtypes = {"dtype": dtype_name(self.options["dtype"]), "order_dtype": self.dtype_of("order")}
        order = step.read(self.inputs.get("order"))
        dequantize = program("gemm:dequantize_int4", **dtypes)
        step.launch(dequantize, **self.weight(step), order=order, out=self.outputs["out"])
