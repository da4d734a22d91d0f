"""Experts in 4 bits: their grouped product, and `dequantize_mxfp4`."""

import math
from collections.abc import Sequence

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import MAX_EXTENT, VECTOR_BYTES, TileKernel, ceil_div, dtype_name
from tileops_portable.experts.pairs import program
from tileops_portable.matmul.gemm import ALIGN, FEW_ROWS
from tileops_portable.matmul.grouped import SHORT_GROUP, GroupedGemm

MXFP4_GROUP = 32
WORD_CODES = 8
EXPANDED_WORDS = 128
"""What a block of `dequantize_mxfp4` takes."""


def as_words(step: Steps, codes: View, shape: Sequence[int] | None = None) -> View:
    return step.read(codes, shape, VECTOR_BYTES // codes.dtype.itemsize).view(torch.int32)


class PackedProduct(GroupedGemm):
    """A step of `moe`. `b` and `b_scale` are in MXFP4, or with a `group_size` in INT4."""

    def configs(self) -> Sequence[Config]:
        if self.tall_group <= SHORT_GROUP:
            return [{"tokens": SHORT_GROUP, "rows": 64, "columns": 128, "stages": 4}]
        tokens = 64 if self.tall_group <= FEW_ROWS else 128
        return [{"tokens": tokens, "rows": 64, "columns": 64, "stages": 2}]

    def steps(self, config: Config, step: Steps) -> None:
        group_size, k, columns = self.options["group_size"], self.first.shape[1], config["columns"]
        span = MXFP4_GROUP
        if group_size is not None:
            span = columns if group_size >= k else math.gcd(group_size, columns)
        static = {"variant": self.variant, "mxfp4": group_size is None, "span": span, **config}
        step.launch(
            program("packed:packed_product", **static),
            a=step.read(self.first, align=ALIGN),
            codes=as_words(step, self.b),
            scales=step.read(self.inputs["b_scale"]),
            out=step.write(self.outputs["out"], align=ALIGN),
            **self.groups_of_rows(step, config["tokens"]),
            group_size=min(group_size or MXFP4_GROUP, k),
        )


class DequantizeMXFP4(TileKernel):
    name = "dequantize_mxfp4"
    arguments = ("codes", "scales", "dtype")

    def prepare(self) -> None:
        *outer, self.k = self.outputs["out"].shape
        self.rows, self.pieces = math.prod(outer), ceil_div(self.k, EXPANDED_WORDS * WORD_CODES)

    def decline(self) -> str | None:
        if (dtype := self.options["dtype"]) not in self.dtypes:
            return f"it gives {' or '.join(map(str, self.dtypes))}, not {dtype}"
        if max(self.rows * self.pieces, self.k) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT // self.pieces} such rows, not {self.rows}"
        return self.target.refusal()

    def steps(self, config: Config, step: Steps) -> None:
        step.launch(
            program("packed:dequantize_mxfp4", dtype=dtype_name(self.options["dtype"])),
            codes=as_words(step, self.first, (self.rows, self.k // 2)),
            scales=step.read(self.inputs["scales"], (self.rows, self.k // MXFP4_GROUP)),
            out=self.outputs["out"].view((self.rows, self.k)),
            pieces=self.pieces,
        )
