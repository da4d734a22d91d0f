"""Choose a configuration of the Hopper GEMM program, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.gemm import BLOCK_K, BLOCK_M, STORE_BYTES, hopper_gemm
from tileops_cuda.hopper.pipeline import BARRIER_BYTES, needs_hopper
from tileops_portable.gemm.kernel import FEW_ROWS, TiledGemm
from tileops_portable.gemm.problem import GemmProblem
from tileops_portable.target import TileKernel, ceil_div

# The time of one output tile by its width. A narrow tile reads `a` twice as often.
_TILE_COST = {256: 2.0, 128: 1.06}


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

        def duration(block_n: int) -> float:
            return ceil_div(problem.tiles(BLOCK_M, block_n), processors) * _TILE_COST[block_n]

        return [
            {"block_n": block_n, "slices": problem.slices(BLOCK_M, block_n, processors)}
            for block_n in sorted(_TILE_COST, key=duration)
        ]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target = GemmProblem(call), self.target_of(call.device)
        block_n, slices = config["block_n"], config["slices"]
        ring_bytes = target.shared_bytes - BLOCK_M * STORE_BYTES - BARRIER_BYTES
        program = target.load(
            hopper_gemm,
            variant=problem.variant(),
            block_n=block_n,
            stages=ring_bytes // (2 * BLOCK_K * (BLOCK_M + block_n)),
        )
        blocks = min(problem.tiles(BLOCK_M, block_n) * slices, target.processors)
        return problem.launcher(program, slices, blocks)
