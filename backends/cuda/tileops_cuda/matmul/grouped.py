"""`grouped_gemm` and its backward, on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_cuda.hopper import HopperKernel
from tileops_cuda.matmul.gemm import program
from tileops_cuda.matmul.tiles import BLOCK_M, most_stages
from tileops_portable.authoring import ceil_div
from tileops_portable.matmul.grouped import (
    SCALE_BLOCK,
    SHORT_GROUP,
    GroupedGemm,
    GroupedGemmBackward,
)

HALF = 128
"""A tile of `b` is two of these: the gate's rows and their partners, or neighbours."""
BLOCK_N = 256


class HopperGroupedGemm(HopperKernel, GroupedGemm):
    name = "hopper_grouped_gemm"

    def decline(self) -> str | None:
        return super().decline() or self.unsuited()

    def unsuited(self) -> str | None:
        if self.tall_group <= SHORT_GROUP:
            return "with so few rows, the portable kernel streams b faster"
        if self.variant.scaled and self.variant.gate and self.n % SCALE_BLOCK:
            return "the second half of b must start on a block of scales"
        return None

    def configs(self) -> Sequence[Config]:
        return [{"stage_count": most_stages(self.target.shared_bytes, 2 * HALF)}]

    def steps(self, config: Config, step: Steps) -> None:
        variant = self.variant
        tiles = self.most_rows(BLOCK_M) * ceil_div(self.n, HALF if variant.gate else 2 * HALF)
        path = "fp8:hopper_grouped_gemm_fp8" if variant.scaled else "grouped:hopper_grouped_gemm"
        step.launch(
            program(path, variant=variant, **config),
            **self.tensors(step, BLOCK_M),
            blocks=min(tiles, self.target.processors),
        )


class HopperGroupedGemmBackward(HopperKernel, GroupedGemmBackward):
    name = "hopper_grouped_gemm_backward"

    def configs(self) -> Sequence[Config]:
        return [{"stage_count": most_stages(self.target.shared_bytes, BLOCK_N)}]

    def steps(self, config: Config, step: Steps) -> None:
        groups, n, k = self.outputs["out"].shape
        step.launch(
            program("grouped_backward:hopper_grouped_gemm_backward", **self.static, **config),
            **self.tensors(step),
            blocks=min(
                groups * ceil_div(n, BLOCK_M) * ceil_div(k, BLOCK_N), self.target.processors
            ),
        )
