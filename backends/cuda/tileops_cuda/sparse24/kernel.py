"""`gemm_sparse24` on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.hopper import BARRIER_BYTES, CONSUMERS, HopperKernel
from tileops_portable.authoring import ceil_div
from tileops_portable.matmul.gemm import FEW_ROWS, count_slices
from tileops_portable.sparse24.kernel import DECODE_ROWS, TiledGemmSparse24, stage_bytes

program = programs_in("tileops_cuda.sparse24.programs")

BLOCK_K = 64
SLAB = 64
STORE_M = 64
"""How many tokens of a slab pass through shared memory at a time."""
# The time of one output tile, by its rows, its columns and the blocks that share its rows.
_TILE_COST = {(256, 128, 2): 1.0, (128, 256, 1): 1.1, (128, 128, 1): 0.77}


class HopperGemmSparse24(HopperKernel, TiledGemmSparse24):
    name = "hopper_gemm_sparse24"

    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and self.m <= DECODE_ROWS:
            return f"up to {DECODE_ROWS} rows, {TiledGemmSparse24.name} streams the weight faster"
        return reason

    def configs(self) -> Sequence[Config]:
        processors = self.target.processors

        def duration(tile: tuple[int, int, int]) -> float:
            m, n, cluster = tile
            return ceil_div(self.tiles(m, n * cluster), processors // cluster) * _TILE_COST[tile]

        tiles = [(FEW_ROWS, 128, 1)] if self.m <= FEW_ROWS else sorted(_TILE_COST, key=duration)
        return [
            {
                "block_m": m,
                "block_n": n,
                "cluster": cluster,
                "slices": count_slices(self.tiles(m, n * cluster), self.k, processors // cluster),
            }
            for m, n, cluster in tiles
        ]

    def steps(self, config: Config, step: Steps) -> None:
        m, n, cluster, static = config["block_m"], config["block_n"], config["cluster"], {**config}
        slices = static.pop("slices")
        ring_bytes = self.target.shared_bytes - 2 * CONSUMERS * STORE_M * SLAB - BARRIER_BYTES
        stages = ring_bytes // stage_bytes(m, n, BLOCK_K)
        step.launch(
            program("gemm:hopper_gemm_sparse24", variant=self.variant, stages=stages, **static),
            **self.tensors(step, slices),
            clusters=min(self.tiles(m, n * cluster) * slices, self.target.processors // cluster),
        )
