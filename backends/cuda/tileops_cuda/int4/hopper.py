"""`gemm_int4` with many tokens on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_cuda.hopper import BARRIER_BYTES
from tileops_cuda.int4.mma import FEW_TOKENS, program
from tileops_cuda.matmul.costs import INT4
from tileops_cuda.matmul.cutting import CutProduct, Layout, tile_layout
from tileops_cuda.matmul.tiles import Build, Choice
from tileops_portable.authoring import ceil_div, round_up
from tileops_portable.int4.kernel import TILE_COLUMNS, TILE_ROWS, TiledGemmInt4
from tileops_portable.matmul.gemm import ALIGN, partial_products

PANELS = 2
DEPTH = PANELS * TILE_COLUMNS
"""The columns in a slot."""


class HopperGemmInt4(CutProduct, TiledGemmInt4):
    name = "hopper_gemm_int4"
    costs = INT4

    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and self.m <= FEW_TOKENS:
            return f"up to {FEW_TOKENS} rows, mma_gemm_int4 streams the weight faster"
        return reason

    def builds(self) -> Sequence[Build]:
        widths = (16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
        return Build(2, widths, (True,), loaders=2), Build(3, widths[:-2], (True,), loaders=2)

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * ceil_div(self.n, block_n)

    def layouts(self, choice: Choice) -> tuple[Layout, Layout]:
        """`b` is the codes, then a word for each span of each row."""
        box, room, loaded = tile_layout(choice.block_m, total=self.m)
        size = choice.block_n * (DEPTH // 2 + 4 * DEPTH // self.span(DEPTH))
        codes = Layout(choice.block_n // TILE_ROWS, round_up(size, BARRIER_BYTES), size)
        return Layout(box, PANELS * room, PANELS * loaded), codes

    def steps(self, config: Config, step: Steps) -> None:
        build, cut = self.cut(config)
        step.launch(
            program("hopper:hopper_gemm_int4", **self.static, span=self.span(DEPTH), build=build),
            **self.operands(step, ALIGN),
            partials=partial_products(step, config["slices"], self.m, self.n),
            **cut,
        )
