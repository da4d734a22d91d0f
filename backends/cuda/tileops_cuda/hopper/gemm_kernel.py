"""Choose a configuration of the Hopper GEMM program, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.gemm import BLOCK_K, STORE_BYTES, hopper_gemm
from tileops_cuda.hopper.pipeline import needs_hopper
from tileops_portable.gemm.kernel import TiledGemm
from tileops_portable.gemm.problem import GemmProblem
from tileops_portable.target import TileKernel


class HopperGemm(TileKernel):
    name = "hopper_gemm"
    arguments = TiledGemm.arguments

    def decline(self, call: Call) -> str | None:
        return needs_hopper(self.target_of(call.device)) or super().decline(call)

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = GemmProblem(call), self.target_of(call.device)
        if problem.m <= 64:
            m, n, cm = 64, 64, 1
        elif problem.tiles(128, 256) < target.processors * 0.75:
            m, n, cm = 128, 128, 1
        else:
            m, n, cm = 128, 256, 2
        return [
            dict(
                block_m=m,
                block_n=n,
                cluster_m=cm,
                cluster_n=1,
                slices=problem.slices(m, n, target.processors),
            )
        ]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, static, target = GemmProblem(call), dict(config), self.target_of(call.device)
        slices = static.pop("slices")
        m, n = config["block_m"], config["block_n"]
        ring_bytes = target.shared_bytes - m * STORE_BYTES - 1024
        static.setdefault("stages", ring_bytes // (2 * BLOCK_K * (m + n)))
        program = target.load(hopper_gemm, variant=problem.variant(slices), **static)
        cluster_m, cluster_n = config["cluster_m"], config["cluster_n"]
        items = problem.tiles(m * cluster_m, n * cluster_n) * slices
        return problem.launcher(
            program, slices, min(items, target.processors // (cluster_m * cluster_n))
        )
