"""Choose the tiles of Hopper's attention for mixed batches."""

from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_cuda.attention.forward import HopperForward, program
from tileops_cuda.attention.tiling import Tiling
from tileops_cuda.hopper import BARRIER_BYTES
from tileops_portable.attention.kernel import TaskKernel
from tileops_portable.authoring import round_up


class HopperMixedAttention(HopperForward, TaskKernel):
    name = "hopper_mixed_attention"

    def prepare(self) -> None:
        super().prepare()
        self.variant = self.variant._replace(piece=1)  # Rows are gathered one by one.

    def decline(self) -> str | None:
        return self.narrow_only() or super().decline()

    def configs(self) -> Sequence[Config]:
        """The widest block of keys that registers hold, and the most of them in shared memory."""
        width, v_width = self.width, self.v_width
        room = self.target.shared_bytes - 2 * BARRIER_BYTES - 2 * 128 * width
        codes = self.fp8 * (round_up(width, 128) + round_up(v_width, 128))
        return [
            {"block_n": block_n, "stages": stages}
            for block_n in ((128, 64) if v_width <= 128 else (64,))
            for stages in ((2,) if self.fp8 else (3, 2))
            if block_n * (2 * stages * (width + v_width) + codes) <= room
        ][:2]

    def steps(self, config: Config, step: Steps) -> None:
        holds_q = self.narrow and not self.variant.biased
        tiling = Tiling(self.width, self.v_width, config["block_n"], config["stages"], 2, holds_q)
        static = {**self.static, "variant": self.variant, "tiling": tiling}
        step.launch(
            program("mixed:hopper_mixed_attention", **static),
            **self.operands(step),
            **self.scratch(step, tiling.block_m, tiling.block_n, self.target.processors),
        )
