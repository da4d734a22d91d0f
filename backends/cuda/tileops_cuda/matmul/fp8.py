"""`gemm_fp8` on Hopper: in tiles of any width, or as a grouped product of one group."""

from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_cuda.matmul.costs import FP8
from tileops_cuda.matmul.cutting import LAG, CutProduct, Layout, tile_layout
from tileops_cuda.matmul.gemm import program
from tileops_cuda.matmul.grouped import BLOCK_N, HopperGroupedGemm
from tileops_cuda.matmul.tiles import BLOCK_M, Build, Choice
from tileops_portable.authoring import ceil_div
from tileops_portable.matmul.gemm import partial_products
from tileops_portable.matmul.grouped import SCALE_BLOCK, GemmFP8

# A tile of 176 columns could lie in three blocks of scales.
_BUILD = Build(2, (*range(16, 161, 16), 192), (False,), loaders=2, spare_bytes=17 << 10)
# Microseconds for a block of K in the grouped product's tile, and for the tile's ends.
_GROUPED_STEP, _GROUPED_TILE = 0.78, 1.3


class HopperGemmFP8(CutProduct, GemmFP8, HopperGroupedGemm):
    name = "hopper_gemm_fp8"
    costs = FP8

    def prepare(self) -> None:
        super().prepare()
        self.k = self.first.shape[1]

    def builds(self) -> Sequence[Build]:
        return [_BUILD]

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def layouts(self, choice: Choice) -> tuple[Layout, Layout]:
        return tile_layout(choice.block_m, total=self.m), tile_layout(choice.block_n)

    def lag(self, turns: int) -> int:
        """One consumer multiplies while the other scales."""
        return LAG

    def configs(self) -> Sequence[Config]:
        """The grouped product's tile is the widest, and the fastest where it fills its waves."""
        own, grouped = super().configs(), HopperGroupedGemm.configs(self)
        waves = ceil_div(self.tiles(BLOCK_M, BLOCK_N), self.target.processors)
        time = waves * (ceil_div(self.k, SCALE_BLOCK) * _GROUPED_STEP + _GROUPED_TILE)
        return [*grouped, *own] if time < self.time(self.ranked[0]) else [*own, *grouped]

    def steps(self, config: Config, step: Steps) -> None:
        if "stage_count" in config:
            HopperGroupedGemm.steps(self, config, step)
            return
        build, cut = self.cut(config)
        step.launch(
            program("dense_fp8:hopper_gemm_fp8", variant=self.variant, build=build),
            **self.tensors(step, config["block_m"]),
            partials=partial_products(step, config["slices"], self.m, self.n),
            **cut,
        )
