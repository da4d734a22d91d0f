"""Choose a configuration of the Hopper 2:4 program, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.pipeline import BARRIER_BYTES, CONSUMERS, needs_hopper
from tileops_cuda.hopper.sparse24 import BLOCK_K, SLAB, hopper_gemm_sparse24
from tileops_portable.gemm.kernel import FEW_ROWS
from tileops_portable.sparse24.kernel import TiledGemmSparse24
from tileops_portable.sparse24.problem import SparseProblem
from tileops_portable.target import TileKernel


class HopperGemmSparse24(TileKernel):
    name = "hopper_gemm_sparse24"
    arguments = TiledGemmSparse24.arguments

    def decline(self, call: Call) -> str | None:
        reason = needs_hopper(self.target_of(call.device)) or super().decline(call)
        if reason is None and SparseProblem(call).m <= FEW_ROWS:
            return f"up to {FEW_ROWS} rows, {TiledGemmSparse24.name} streams the weight faster"
        return reason

    def configs(self, call: Call) -> Sequence[Config]:
        problem, processors = SparseProblem(call), self.target_of(call.device).processors
        m, n, cluster = (256, 128, 2) if problem.m > 128 else (128, 128, 1)
        slices = problem.slices(m, n * cluster, processors // cluster)
        tile = {"block_m": m, "block_n": n, "cluster": cluster}
        return [{**tile, "store_m": 64, "in_flight": 0, "slices": slices}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target, static = SparseProblem(call), self.target_of(call.device), dict(config)
        m, n, cluster = config["block_m"], config["block_n"], config["cluster"]
        slices = static.pop("slices")
        ring_bytes = target.shared_bytes - CONSUMERS * config["store_m"] * SLAB * 2 - BARRIER_BYTES
        stages = ring_bytes // (BLOCK_K * (2 * m + n + n // 8))
        program = target.load(
            hopper_gemm_sparse24, variant=problem.variant(), stages=stages, **static
        )
        clusters = min(problem.tiles(m, n * cluster) * slices, target.processors // cluster)
        return problem.launcher(program, slices, clusters)
