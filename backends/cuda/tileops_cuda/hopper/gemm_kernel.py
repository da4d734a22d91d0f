"""Choose a configuration of the Hopper GEMM program, and launch it."""

from collections.abc import Sequence
from functools import partial

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.gemm import hopper_gemm
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_cuda.hopper.product_loop import BLOCK_M, most_stages, widths_by_speed
from tileops_portable.gemm.kernel import FEW_ROWS, TiledGemm
from tileops_portable.gemm.problem import GemmProblem
from tileops_portable.target import TileKernel


class HopperGemm(TileKernel):
    name = "hopper_gemm"
    arguments = TiledGemm.arguments

    def decline(self, call: Call) -> str | None:
        reason = needs_hopper(self.target_of(call.device)) or super().decline(call)
        if reason is None and GemmProblem(call).m <= FEW_ROWS:
            return f"up to {FEW_ROWS} rows, {TiledGemm.name} streams b faster"
        return reason

    def configs(self, call: Call) -> Sequence[Config]:
        problem, processors = GemmProblem(call), self.target_of(call.device).processors
        return [
            {"block_n": block_n, "slices": slices}
            for block_n in widths_by_speed(partial(problem.tiles, BLOCK_M), processors)
            for slices in problem.slicings(BLOCK_M, block_n, processors)
        ]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target = GemmProblem(call), self.target_of(call.device)
        block_n, slices = config["block_n"], config["slices"]
        program = target.load(
            hopper_gemm,
            variant=problem.variant(),
            block_n=block_n,
            stage_count=most_stages(target.shared_bytes, block_n),
        )
        blocks = min(problem.tiles(BLOCK_M, block_n) * slices, target.processors)
        return problem.launcher(program, slices, blocks)
