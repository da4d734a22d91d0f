"""`gemm_fp8` on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_cuda.matmul.costs import FP8, NARROW
from tileops_cuda.matmul.cutting import LAG, CutProduct, Layout, tile_layout
from tileops_cuda.matmul.gemm import program
from tileops_cuda.matmul.tiles import Build, Choice
from tileops_portable.authoring import ceil_div
from tileops_portable.matmul.gemm import partial_products
from tileops_portable.matmul.grouped import GemmFP8

# A short call pays a microsecond for a long program, so narrow tiles have one of their own.
_NARROW = Build(
    2, (*range(16, NARROW + 1, 16),), (False,), loaders=3, spare_bytes=16 << 10, rehearses=True
)
_WIDE = _NARROW._replace(widths=(*range(NARROW + 16, 193, 16), 224, 256))
_PAIRED = _NARROW._replace(widths=(128, 192, 224, 256), cluster=2)
_HALVED = _NARROW._replace(widths=(*range(16, 129, 16),), halves=True, rehearses=False)


class HopperGemmFP8(CutProduct, GemmFP8):
    name = "hopper_gemm_fp8"
    costs = FP8

    def prepare(self) -> None:
        super().prepare()
        self.k = self.first.shape[1]

    def builds(self) -> Sequence[Build]:
        return [_NARROW, _WIDE, _PAIRED, _HALVED]

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def layouts(self, choice: Choice) -> tuple[Layout, Layout]:
        a = tile_layout(choice.block_m, total=self.m)
        return a, tile_layout(choice.block_n, parts=choice.cluster)

    def lag(self, turns: int) -> int:
        """One consumer multiplies while the other scales."""
        return LAG

    def steps(self, config: Config, step: Steps) -> None:
        build, cut = self.cut(config)
        step.launch(
            program("dense_fp8:hopper_gemm_fp8", variant=self.variant, build=build),
            **self.tensors(step, config["block_m"]),
            partials=partial_products(step, config["slices"], self.m, self.n),
            **cut,
        )
