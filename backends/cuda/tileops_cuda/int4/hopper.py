"""`gemm_int4` with many tokens on Hopper."""

from collections.abc import Sequence

from tileops.backend import Config, Steps
from tileops_cuda.hopper import BARRIER_BYTES, CONSUMERS, HopperKernel
from tileops_cuda.int4.mma import MANY_TOKENS, program
from tileops_portable.authoring import ceil_div
from tileops_portable.int4.kernel import TILE_COLUMNS, TiledGemmInt4
from tileops_portable.matmul.gemm import ALIGN, count_slices, partial_products

ROWS = 64 * CONSUMERS
_MOST_STAGES = 8
_FEW_TOKENS = 16
# The time of one output tile by its tokens. A narrow tile expands each code twice as often.
_TILE_COST = {256: 2.0, 128: 1.3}


class HopperGemmInt4(HopperKernel, TiledGemmInt4):
    name = "hopper_gemm_int4"

    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and self.m <= _FEW_TOKENS:
            return f"up to {_FEW_TOKENS} rows, mma_gemm_int4 streams the weight faster"
        return reason

    def _tiles(self, tokens: int) -> int:
        return ceil_div(self.m, tokens) * ceil_div(self.n, ROWS)

    def configs(self) -> Sequence[Config]:
        processors = self.target.processors

        def duration(tokens: int) -> float:
            return ceil_div(self._tiles(tokens), processors) * _TILE_COST[tokens]

        def slices(tokens: int) -> int:
            return 1 if self.n % ALIGN else count_slices(self._tiles(tokens), self.k, processors)

        if self.m >= MANY_TOKENS:
            widths = sorted(_TILE_COST, key=duration)
        else:
            widths = [64, 128] if self.m <= 64 else [128, 64]
        return [{"tokens": tokens, "slices": slices(tokens)} for tokens in widths]

    def steps(self, config: Config, step: Steps) -> None:
        tokens, slices, span = config["tokens"], config["slices"], self.span(TILE_COLUMNS)
        slot_bytes = TILE_COLUMNS * (2 * tokens + ROWS // 2 + 4 * ROWS // span)
        stages = min(_MOST_STAGES, (self.target.shared_bytes - 2 * BARRIER_BYTES) // slot_bytes)
        step.launch(
            program(
                "hopper:hopper_gemm_int4", **self.static, span=span, tokens=tokens, stages=stages
            ),
            **self.operands(step),
            partials=partial_products(step, slices, self.m, self.n),
            blocks=min(self._tiles(tokens) * slices, self.target.processors),
        )
