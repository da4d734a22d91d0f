"""Choose a configuration of the Hopper 2:4 program, and launch it."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.hopper.pipeline import BARRIER_BYTES, CONSUMERS, needs_hopper
from tileops_cuda.hopper.sparse24 import BLOCK_K, SLAB, STORE_M, hopper_gemm_sparse24
from tileops_portable.gemm.kernel import FEW_ROWS
from tileops_portable.sparse24.kernel import DECODE_ROWS, TiledGemmSparse24, stage_bytes
from tileops_portable.sparse24.problem import SparseProblem
from tileops_portable.target import TileKernel, ceil_div

# The time of one output tile, by its rows, its columns and the blocks that share its rows.
_TILE_COST = {(256, 128, 2): 1.0, (128, 256, 1): 1.1, (128, 128, 1): 0.77}


class HopperGemmSparse24(TileKernel):
    name = "hopper_gemm_sparse24"
    arguments = TiledGemmSparse24.arguments

    def decline(self, call: Call) -> str | None:
        reason = needs_hopper(self.target_of(call.device)) or super().decline(call)
        if reason is None and SparseProblem(call).m <= DECODE_ROWS:
            return f"up to {DECODE_ROWS} rows, {TiledGemmSparse24.name} streams the weight faster"
        return reason

    def configs(self, call: Call) -> Sequence[Config]:
        problem, processors = SparseProblem(call), self.target_of(call.device).processors

        def duration(tile: tuple[int, int, int]) -> float:
            m, n, cluster = tile
            return ceil_div(problem.tiles(m, n * cluster), processors // cluster) * _TILE_COST[tile]

        tiles = [(FEW_ROWS, 128, 1)] if problem.m <= FEW_ROWS else sorted(_TILE_COST, key=duration)
        return [
            {
                "block_m": m,
                "block_n": n,
                "cluster": cluster,
                "slices": problem.slices(m, n * cluster, processors // cluster),
            }
            for m, n, cluster in tiles
        ]

    def launcher(self, call: Call, config: Config) -> Launcher:
        problem, target, static = SparseProblem(call), self.target_of(call.device), dict(config)
        m, n, cluster = config["block_m"], config["block_n"], config["cluster"]
        slices = static.pop("slices")
        ring_bytes = target.shared_bytes - 2 * CONSUMERS * STORE_M * SLAB - BARRIER_BYTES
        stages = ring_bytes // stage_bytes(m, n, BLOCK_K)
        program = target.load(
            hopper_gemm_sparse24, variant=problem.variant(), stages=stages, **static
        )
        clusters = min(problem.tiles(m, n * cluster) * slices, target.processors // cluster)
        return problem.launcher(program, slices, clusters)
