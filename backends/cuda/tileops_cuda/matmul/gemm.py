"""`gemm` and `conv2d` on Hopper, and the tiles of the loop that all its products share."""

from collections.abc import Callable, Sequence
from functools import partial

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.hopper import BARRIER_BYTES, CONSUMERS, HopperKernel
from tileops_portable.authoring import ceil_div
from tileops_portable.matmul.convolution import TiledConv2d
from tileops_portable.matmul.gemm import FEW_ROWS, TiledGemm

program = programs_in("tileops_cuda.matmul.programs")

BLOCK_M = 64 * CONSUMERS
BLOCK_K = 64
STORE_BYTES = 256
"""How much of each output row passes through shared memory at a time."""
# The time of one output tile by its width. A narrow tile reads `a` twice as often.
_TILE_COST = {256: 2.0, 128: 1.06}


def widths_by_speed(tiles: Callable[[int], int], processors: int) -> list[int]:
    """From the number of output tiles at each width."""
    return sorted(_TILE_COST, key=lambda n: ceil_div(tiles(n), processors) * _TILE_COST[n])


def most_stages(shared_bytes: int, block_n: int) -> int:
    ring_bytes = shared_bytes - BLOCK_M * STORE_BYTES - BARRIER_BYTES
    return ring_bytes // (2 * BLOCK_K * (BLOCK_M + block_n))


class HopperGemm(HopperKernel, TiledGemm):
    name = "hopper_gemm"

    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and self.m <= FEW_ROWS:
            return f"up to {FEW_ROWS} rows, {TiledGemm.name} streams b faster"
        return reason

    def configs(self) -> Sequence[Config]:
        return [
            {"block_n": block_n, "slices": slices}
            for block_n in widths_by_speed(partial(self.tiles, BLOCK_M), self.target.processors)
            for slices in self.slicings(BLOCK_M, block_n)
        ]

    def steps(self, config: Config, step: Steps) -> None:
        block_n, slices = config["block_n"], config["slices"]
        stages = most_stages(self.target.shared_bytes, block_n)
        step.launch(
            program("gemm:hopper_gemm", variant=self.variant, block_n=block_n, stage_count=stages),
            **self.tensors(step, slices),
            blocks=min(self.tiles(BLOCK_M, block_n) * slices, self.target.processors),
        )


class HopperConv2d(HopperKernel, TiledConv2d):
    name = "hopper_conv2d"

    def configs(self) -> Sequence[Config]:
        widths = widths_by_speed(partial(self.tiles, BLOCK_M), self.target.processors)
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
