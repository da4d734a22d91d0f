"""`gemm_sparse24`."""

from collections.abc import Sequence

from tileops.backend import Config, Steps, View, programs_in
from tileops_portable.authoring import TileKernel, ceil_div, row_count
from tileops_portable.matmul.gemm import (
    ALIGN,
    FEW_ROWS,
    GemmVariant,
    count_slices,
    partial_products,
)

program = programs_in("tileops_portable.sparse24.programs")

DECODE_ROWS = 16


def stage_bytes(block_m: int, block_n: int, block_k: int) -> int:
    """A tile of `a`, and one of the weight's values and positions."""
    return block_k * (2 * block_m + block_n + block_n // 8)


class TiledGemmSparse24(TileKernel):
    name = "tiled_gemm_sparse24"
    arguments = ("a", "values", "positions", "bias")

    def prepare(self) -> None:
        self.m, self.k = row_count(self.first), self.first.shape[-1]
        self.n = self.inputs["values"].shape[0]
        self.variant = GemmVariant(self.dtype, self.dtype, bias="bias" in self.inputs)

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def configs(self) -> Sequence[Config]:
        processors = self.target.processors
        if self.m <= DECODE_ROWS:
            m, n, k, stages = 16, 64, 128, 4
        elif self.m <= FEW_ROWS or self.tiles(128, 128) < processors:
            m, n, k, stages = 64, 64, 128, 3
        else:
            m, n, k, stages = 128, 128, 64, 3
        # Leave room for the expanded tile, which a card without sparse products needs.
        stages = min(stages, (self.target.shared_bytes - 2 * n * k) // stage_bytes(m, n, k))
        slices = count_slices(self.tiles(m, n), self.k, 2 * processors)
        return [{"block_m": m, "block_n": n, "block_k": k, "stages": stages, "slices": slices}]

    def steps(self, config: Config, step: Steps) -> None:
        static = dict(config)
        tensors = self.tensors(step, static.pop("slices"))
        step.launch(program("gemm:tiled_gemm_sparse24", variant=self.variant, **static), **tensors)

    def tensors(self, step: Steps, slices: int) -> dict[str, View | None]:
        return {
            "a": step.read(self.first, (self.m, self.k), ALIGN),
            "values": step.read(self.inputs["values"], align=ALIGN),
            "positions": step.read(self.inputs["positions"], align=ALIGN),
            "bias": step.read(self.inputs.get("bias")),
            "out": step.write(self.outputs["out"], (self.m, self.n), ALIGN),
            "partials": partial_products(step, slices, self.m, self.n),
        }
