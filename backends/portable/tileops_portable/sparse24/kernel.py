"""Choose a configuration of the portable 2:4 program, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_portable.gemm.kernel import FEW_ROWS
from tileops_portable.sparse24.problem import SparseProblem
from tileops_portable.sparse24.program import tiled_gemm_sparse24
from tileops_portable.target import TileKernel

DECODE_ROWS = 16


def stage_bytes(block_m: int, block_n: int, block_k: int) -> int:
    """A tile of `a`, and one of the weight's values and positions."""
    return block_k * (2 * block_m + block_n + block_n // 8)


class TiledGemmSparse24(TileKernel):
    name = "tiled_gemm_sparse24"
    arguments = ("a", "values", "positions", "bias")

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = SparseProblem(call), self.target_of(call.device)
        if problem.m <= DECODE_ROWS:
            m, n, k, stages = 16, 64, 128, 4
        elif problem.m <= FEW_ROWS or problem.tiles(128, 128) < target.processors:
            m, n, k, stages = 64, 64, 128, 3
        else:
            m, n, k, stages = 128, 128, 64, 3
        # Leave room for the expanded tile, which a card without sparse products needs.
        stages = min(stages, (target.shared_bytes - 2 * n * k) // stage_bytes(m, n, k))
        tile = {"block_m": m, "block_n": n, "block_k": k, "stages": stages}
        return [{**tile, "slices": problem.slices(m, n, 2 * target.processors)}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, static = SparseProblem(call), dict(config)
        slices = static.pop("slices")
        target = self.target_of(call.device)
        program = target.load(tiled_gemm_sparse24, variant=problem.variant(), **static)
        return problem.launcher(program, slices)
