"""`gemm`, the ops that are built on it, and `conv2d`, on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.hopper import HopperKernel
from tileops_cuda.matmul.costs import DENSE
from tileops_cuda.matmul.cutting import CutProduct, Layout, tile_layout
from tileops_cuda.matmul.tiles import BLOCK_M, Build, Choice, most_stages
from tileops_portable.authoring import ceil_div, round_up
from tileops_portable.matmul.convolution import TiledConv2d
from tileops_portable.matmul.gemm import ALIGN, TiledGemm
from tileops_portable.matmul.linear_loss import LinearCrossEntropy
from tileops_portable.matmul.low_rank import LowRankGemm, LowRankGemmBackward
from tileops_portable.matmul.projections import GatedGemm, JoinedGemm

program = programs_in("tileops_cuda.matmul.programs")

_FEW_ROWS = 16
# The time of a convolution's output tile by its width. A narrow tile gathers `x` twice as often.
_TILE_COST = {256: 2.0, 128: 1.06}


class HopperGemm(CutProduct, TiledGemm):
    name = "hopper_gemm"
    costs = DENSE

    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and self.m <= _FEW_ROWS and not self._streams_unevenly():
            return f"up to {_FEW_ROWS} rows, {TiledGemm.name} streams b faster"
        return reason

    def _streams_unevenly(self) -> bool:
        """Whether the portable kernel would end with a few processors working alone: on a second
        of its narrow blocks, with a long K, or on a third of its wide ones."""
        narrow, wide = (self.tiles(_FEW_ROWS, n) / self.target.processors for n in (16, 64))
        return self.may_split() and ((1 < narrow < 1.3 and self.k >= 8192) or 2 < wide < 2.5)

    def builds(self) -> Sequence[Build]:
        variant = self.variant
        # One instruction takes `a` and `b` in either order only if they lie alike.
        alike = variant.trans_a != variant.trans_b and variant.out_dtype != "float32"
        swaps = (False, True) if alike else (False,)
        widths = tuple(range(16, 257, 16)) if variant.trans_b else (16, *range(32, 257, 32))
        return (
            Build(2, widths, swaps, boxes=2),
            Build(3, tuple(width for width in widths if width <= 192), swaps),
            Build(2, tuple(width for width in widths if width > 192), swaps, cluster=2, boxes=2),
        )

    def layouts(self, choice: Choice) -> tuple[Layout, Layout]:
        variant, columns = self.variant, round_up(self.n, ALIGN)
        a = tile_layout(choice.block_m, variant.trans_a, self.m)
        return a, tile_layout(choice.block_n, not variant.trans_b, columns, choice.cluster)

    def may_split(self) -> bool:
        return self.splits and not self.variant.batched

    def may_store_twice(self) -> bool:
        """Not if it adds to the output in place."""
        return not self.variant.residual or self.inputs["residual"].base != self.outputs["out"].base

    def steps(self, config: Config, step: Steps) -> None:
        build, cut = self.cut(config)
        multiply = program("gemm:hopper_gemm", variant=self.variant, build=build)
        step.launch(multiply, **self.tensors(step, config["slices"]), **cut)


class HopperJoinedGemm(HopperGemm, JoinedGemm):
    name = "hopper_joined_gemm"

    def steps(self, config: Config, step: Steps) -> None:
        build, cut = self.cut(config)
        multiply = program("projections:hopper_joined_gemm", variants=self.variants, build=build)
        step.launch(multiply, **self.operands(step), **cut)


class HopperGatedGemm(HopperGemm, GatedGemm):
    """Half of a tile's columns come from each weight."""

    name = "hopper_gated_gemm"

    def builds(self) -> Sequence[Build]:
        return [
            build._replace(widths=tuple(n for n in build.widths if n % 32 == 0), swaps=(False,))
            for build in super().builds()
        ]

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * ceil_div(self.widths[0], block_n // 2)

    def layouts(self, choice: Choice) -> tuple[Layout, Layout]:
        return super().layouts(choice)[0], tile_layout(choice.block_n, parts=2 * choice.cluster)

    def out_width(self, choice: Choice) -> int:
        return choice.block_n // 2

    def steps(self, config: Config, step: Steps) -> None:
        build, cut = self.cut(config)
        multiply = program("projections:hopper_gated_gemm", variant=self.variant, build=build)
        step.launch(multiply, **self.operands(step), **cut)


class HopperLowRankGemm(HopperKernel, LowRankGemm):
    name = "hopper_low_rank_gemm"
    products = (HopperGemm, TiledGemm)


class HopperLowRankGemmBackward(HopperKernel, LowRankGemmBackward):
    name = "hopper_low_rank_gemm_backward"
    products = (HopperGemm, TiledGemm)


class HopperLinearCrossEntropy(HopperKernel, LinearCrossEntropy):
    name = "hopper_linear_cross_entropy"
    products = (HopperGemm, TiledGemm)


class HopperConv2d(HopperKernel, TiledConv2d):
    name = "hopper_conv2d"

    def configs(self) -> Sequence[Config]:
        def time(width: int) -> float:
            waves = ceil_div(self.tiles(BLOCK_M, width), self.target.processors)
            return waves * _TILE_COST[width]

        widths = sorted(_TILE_COST, key=time)
        return [{"block_n": block_n} for block_n in widths]

    def steps(self, config: Config, step: Steps) -> None:
        stages = most_stages(self.target.shared_bytes, config["block_n"])
        step.launch(
            program(
                "convolution:hopper_conv2d", variant=self.variant, stage_count=stages, **config
            ),
            **self.operands(step),
            blocks=min(self.tiles(BLOCK_M, config["block_n"]), self.target.processors),
        )
