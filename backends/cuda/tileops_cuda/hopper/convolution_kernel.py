"""Choose a configuration of the Hopper convolution program, and launch it."""

from collections.abc import Sequence
from functools import partial

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.convolution import hopper_conv2d
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_cuda.hopper.product_loop import BLOCK_M, most_stages, widths_by_speed
from tileops_portable.gemm.convolution_kernel import ConvolutionProblem, TiledConv2d


class HopperConv2d(TiledConv2d):
    name = "hopper_conv2d"

    def decline(self, call: Call) -> str | None:
        return needs_hopper(self.target_of(call.device)) or super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        tiles = partial(ConvolutionProblem(call).tiles, BLOCK_M)
        processors = self.target_of(call.device).processors
        return [{"block_n": block_n} for block_n in widths_by_speed(tiles, processors)]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target, block_n = (
            ConvolutionProblem(call),
            self.target_of(call.device),
            config["block_n"],
        )
        stages = most_stages(target.shared_bytes, block_n)
        program = target.load(
            hopper_conv2d, variant=problem.variant, block_n=block_n, stage_count=stages
        )
        return problem.launcher(program, min(problem.tiles(BLOCK_M, block_n), target.processors))
