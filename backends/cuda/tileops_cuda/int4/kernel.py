"""Choose a tiling for NVIDIA's INT4 program."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.int4.program import Tiling, mma_gemm_int4
from tileops_portable.int4.kernel import Int4Product
from tileops_portable.int4.problem import Int4Problem
from tileops_portable.target import ceil_div

MANY_TOKENS = 512
"""Fewer tokens do not sway the choice of a tile, so that a server compiles few programs."""

# By a block's tokens: tiles, depth, row warps, column warps and stages, the tallest block first.
_SHAPES = {
    8: [(4, 128, 1, 4, 2), (2, 128, 1, 8, 3)],
    16: [(2, 128, 4, 2, 4), (2, 128, 2, 4, 3), (1, 128, 2, 4, 4)],
    32: [(2, 64, 4, 2, 4), (2, 64, 1, 4, 4)],
    64: [(4, 64, 4, 1, 4), (2, 64, 2, 2, 4)],
}
# For each processor. Tall blocks reread the tokens less often, which is worth leaving some idle.
# But one with two stages needs others beside it to cover its loads.
_LEAST_BLOCKS = {8: 1.5, 16: 0.6, 32: 0.6, 64: 0.6}


class MmaGemmInt4(Int4Product):
    name = "mma_gemm_int4"

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = Int4Problem(call), self.target_of(call.device)
        tokens = next((size for size in _SHAPES if problem.m <= size), max(_SHAPES))
        configs = []
        for tiles, depth, row_warps, column_warps, stages in _SHAPES[tokens]:
            config = {
                "tokens": tokens,
                "tiles": tiles,
                "depth": depth,
                "row_warps": row_warps,
                "column_warps": column_warps,
                "stages": stages,
                "scale_sums": tokens <= 16 and problem.span(depth) >= 32,
            }
            slot_bytes = 4 * _tiling(problem, config).slot_words
            configs.append(config | {"stages": min(stages, target.shared_bytes // slot_bytes)})

        def keeps_busy(config: Config) -> bool:
            blocks = ceil_div(problem.n, _tiling(problem, config).rows)
            if problem.m >= MANY_TOKENS:
                blocks *= ceil_div(problem.m, tokens)
            return blocks >= _LEAST_BLOCKS[tokens] * target.processors

        default = next(filter(keeps_busy, configs), configs[-1])
        return sorted(configs, key=lambda config: config is not default)

    def program(self, problem: Int4Problem, config: Config) -> Launcher:
        return self.target_of(problem.device).load(
            mma_gemm_int4,
            dtype=problem.dtype,
            has_bias=problem.has_bias,
            tiling=_tiling(problem, config),
        )


def _tiling(problem: Int4Problem, config: Config) -> Tiling:
    return Tiling(**config, span=problem.span(config["depth"]))
