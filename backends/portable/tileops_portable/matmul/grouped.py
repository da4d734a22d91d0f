"""`grouped_gemm` and its backward, and `gemm_fp8`, which is a grouped product of one group."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch

from tileops.backend import Config, Steps, View
from tileops_portable.authoring import (
    Target,
    TileKernel,
    ceil_div,
    dtype_name,
    vector_of,
    with_dimensions,
)
from tileops_portable.matmul.gemm import ALIGN, FEW_ROWS, as_stored, program

FP8 = "float8_e4m3fn"
SCALE_BLOCK = 128
LISTED = 3
"""The integers that describe a tile: its group, its first row, and its group's end."""
SHORT_GROUP = 16
"""The rows of the shortest tile. Groups that fit in it are bound by reading `b`."""


class GroupedVariant(NamedTuple):
    dtype: str
    out_dtype: str
    trans_b: bool
    offsets: str | None
    """Their dtype, or None for a single group."""
    gate: str | None = None
    """The activation of `b`'s first half, whose product with the second half is the output."""

    @property
    def scaled(self) -> bool:
        return self.dtype == FP8


def fp8_refusal(target: Target) -> str | None:
    if target.fp8_operands() is None:
        return "it needs FP8 tensor cores, which came with sm_89; Ampere has none"
    return None


class GroupedGemm(TileKernel):
    """As a step of `moe`, it may also have the scales of FP8 and the option `gate`."""

    name = "tiled_grouped_gemm"
    arguments: ClassVar[tuple[str, ...]] = ("a", "b", "offsets")
    asserts_bounds = True

    def prepare(self) -> None:
        b, out, gate = self.inputs["b"], self.outputs["out"], self.options.get("gate")
        k_major = gate is not None or "b_scale" in self.inputs
        self.b, trans_b = (b, True) if k_major else as_stored(b, True)
        self.groups = b.shape[0] if "offsets" in self.inputs else 1
        self.m, self.n = out.shape
        self.tall_group = min(self.m, 2 * ceil_div(self.m, self.groups))
        """The rows to size a tile for: groups are uneven, and a second tile reads `b` again."""
        offsets = self.dtype_of("offsets")
        self.variant = GroupedVariant(self.dtype, dtype_name(out.dtype), trans_b, offsets, gate)
        self.operand_dtype = self.target.fp8_operands() if self.variant.scaled else self.dtype

    def most_rows(self, block_m: int) -> int:
        """The most tiles of rows, however the rows fall into groups."""
        return min(ceil_div(self.m, block_m) + self.groups - 1, self.m)

    def configs(self) -> Sequence[Config]:
        scaled, halves = self.variant.scaled, 2 if self.variant.gate else 1
        if self.tall_group <= SHORT_GROUP:
            m, n, k = SHORT_GROUP, 64, 128
        elif self.tall_group <= FEW_ROWS or scaled:
            m, n, k = 64, 64, 128 if scaled else 64
        else:
            m, n, k = 128, 128 // halves, 32
        row_bytes = k * (1 if self.operand_dtype == FP8 else 2) + 4 * scaled
        stages = min(4, self.target.shared_bytes // ((m + halves * n) * row_bytes))
        return [{"block_m": m, "block_n": n, "block_k": k, "stages": stages}]

    def steps(self, config: Config, step: Steps) -> None:
        static = {"variant": self.variant, "operand_dtype": self.operand_dtype, **config}
        step.launch(
            program("grouped:grouped_gemm", **static), **self.tensors(step, config["block_m"])
        )

    def tensors(self, step: Steps, block_m: int) -> dict[str, View | None]:
        vector = vector_of(self.first)
        tensors = {
            "a": step.read(self.first, align=vector),
            "b": step.read(self.b, (self.groups, *self.b.shape[-2:]), vector),
            "out": step.write(self.outputs["out"], align=ALIGN),
        }
        if self.variant.offsets:
            tensors |= self.groups_of_rows(step, block_m)
        for name, dimensions in (("a_scale", 2), ("b_scale", 3)):
            if scales := self.inputs.get(name):
                tensors[name] = step.read(scales, with_dimensions(scales.shape, dimensions))
        return tensors

    def groups_of_rows(self, step: Steps, block_m: int) -> dict[str, View]:
        listing = step.scratch("listing", (1 + LISTED * self.most_rows(block_m),), torch.int32)
        return {"offsets": step.read(self.inputs["offsets"]), "listing": listing}


class GemmFP8(GroupedGemm):
    name = "tiled_gemm_fp8"
    arguments = ("a", "b", "a_scale", "b_scale", "out_dtype")
    dtypes = (torch.float8_e4m3fn,)

    def decline(self) -> str | None:
        return fp8_refusal(self.target) or super().decline()


class GroupedGemmBackward(TileKernel):
    name = "tiled_grouped_gemm_backward"
    arguments = ("grad", "a", "offsets")

    def prepare(self) -> None:
        self.static = {"dtype": self.dtype, "index_dtype": self.dtype_of("offsets")}

    def configs(self) -> Sequence[Config]:
        return [{"block": 128, "block_k": 32, "stages": 3}]

    def steps(self, config: Config, step: Steps) -> None:
        backward = program("grouped:grouped_gemm_backward", **self.static, **config)
        step.launch(backward, **self.tensors(step))

    def tensors(self, step: Steps) -> dict[str, View | None]:
        return {
            "grad": step.read(self.inputs["grad"], align=ALIGN),
            "a": step.read(self.inputs["a"], align=ALIGN),
            "offsets": step.read(self.inputs["offsets"]),
            "out": step.write(self.outputs["out"], align=ALIGN),
        }
