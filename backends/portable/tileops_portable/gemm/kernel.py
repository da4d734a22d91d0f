"""Choose a configuration of the portable GEMM program, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_portable.gemm.problem import GemmProblem
from tileops_portable.gemm.program import tiled_gemm
from tileops_portable.target import TileKernel

FEW_ROWS = 64


class TiledGemm(TileKernel):
    name = "tiled_gemm"
    arguments = ("a", "b", "bias", "trans_a", "trans_b", "activation", "out_dtype")

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = GemmProblem(call), self.target_of(call.device)
        if problem.m <= 16:
            tiles = [(16, 64, 128, 4, 128), (16, 32, 256, 4, 128)]
            if problem.tiles(16, 32) <= target.processors:
                tiles.reverse()
        elif problem.m <= FEW_ROWS:
            tiles = [(64, 64, 128, 3, 128), (64, 64, 64, 4, 128)]
        elif problem.tiles(128, 128) < target.processors:
            tiles = [(64, 64, 128, 3, 128), (128, 128, 32, 4, 128)]
        else:
            tiles = [(128, 128, 32, 4, 128), (128, 256, 32, 4, 256)]
        return [
            {
                "block_m": m,
                "block_n": n,
                "block_k": k,
                "stages": min(stages, target.shared_bytes // (2 * (m + n) * k)),
                "threads": threads,
                "slices": slices,
            }
            for m, n, k, stages, threads in tiles
            for slices in problem.slicings(m, n, target.processors)
        ]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, static = GemmProblem(call), dict(config)
        slices = static.pop("slices")
        target = self.target_of(call.device)
        program = target.load(tiled_gemm, variant=problem.variant(), **static)
        return problem.launcher(program, slices)
