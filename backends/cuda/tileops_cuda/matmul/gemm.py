"""`gemm`, the ops that are built on it, and `conv2d`, on Hopper."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.hopper import HopperKernel
from tileops_cuda.matmul.tiles import BLOCK_M, TILES, Choice, Tile, by_speed, most_stages
from tileops_portable.authoring import ceil_div
from tileops_portable.matmul.convolution import TiledConv2d
from tileops_portable.matmul.gemm import TiledGemm
from tileops_portable.matmul.linear_loss import LinearCrossEntropy
from tileops_portable.matmul.low_rank import LowRankGemm, LowRankGemmBackward
from tileops_portable.matmul.projections import GatedGemm, JoinedGemm

program = programs_in("tileops_cuda.matmul.programs")

_FEW_ROWS = 32
_CANDIDATES = 4
# The time of a convolution's output tile by its width. A narrow tile gathers `x` twice as often.
_TILE_COST = {256: 2.0, 128: 1.06}


class HopperGemm(HopperKernel, TiledGemm):
    name = "hopper_gemm"
    shapes: ClassVar[Sequence[Tile]] = TILES

    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and self.m <= _FEW_ROWS:
            return f"up to {_FEW_ROWS} rows, {TiledGemm.name} streams b faster"
        return reason

    def configs(self) -> Sequence[Config]:
        # A tile of an untransposed `b` is cut across its rows into swizzled panels.
        shapes = [(m, n) for m, n in self.shapes if self.variant.trans_b or n % 64 == 0 or n < 64]
        choices = [Choice(n, slices, m) for m, n in shapes for slices in self.slicings(m, n)]
        ranked = by_speed(choices, self.tiles, (self.m, self.n, self.k), self.target.processors)
        # Every tile is among them, so compiling one call's serves any number of rows.
        firsts = {(each.block_m, each.block_n): each for each in reversed(ranked)}.values()
        kept = {*ranked[:_CANDIDATES], *firsts}
        return [choice._asdict() for choice in ranked if choice in kept]

    def slicings(self, block_m: int, block_n: int) -> list[int]:
        if self.variant.batched or not self.splits:
            return [1]
        most = max(1, min(self.target.processors // self.tiles(block_m, block_n), self.k // 256))
        return sorted({1, 1 + (self.k >= 4096), max(most // 2, 1), most})

    def steps(self, config: Config, step: Steps) -> None:
        tensors = self.tensors(step, config["slices"])
        self.launch(step, config, "gemm:hopper_gemm", {"variant": self.variant}, tensors)

    def launch(
        self, step: Steps, config: Config, path: str, static: dict[str, Any], tensors: Any
    ) -> None:
        block_n, slices, block_m = (config[name] for name in Choice._fields)
        stages = most_stages(self.target.shared_bytes, block_n, block_m)
        step.launch(
            program(path, **static, tile=(block_m, block_n), stage_count=stages),
            **tensors,
            blocks=min(self.tiles(block_m, block_n) * slices, self.target.processors),
        )


class HopperJoinedGemm(HopperGemm, JoinedGemm):
    name = "hopper_joined_gemm"

    def steps(self, config: Config, step: Steps) -> None:
        static, tensors = {"variants": self.variants}, self.operands(step)
        self.launch(step, config, "projections:hopper_joined_gemm", static, tensors)


class HopperGatedGemm(HopperGemm, GatedGemm):
    """Half of a tile's columns come from each weight."""

    name = "hopper_gated_gemm"
    shapes = tuple((m, n) for m, n in TILES if n % 64 == 0 and n > 64)

    def tiles(self, block_m: int, block_n: int) -> int:
        return ceil_div(self.m, block_m) * ceil_div(self.widths[0], block_n // 2)

    def steps(self, config: Config, step: Steps) -> None:
        static, tensors = {"variant": self.variant}, self.operands(step)
        self.launch(step, config, "projections:hopper_gated_gemm", static, tensors)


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
