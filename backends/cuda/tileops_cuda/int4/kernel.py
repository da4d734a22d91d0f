"""Choose a tiling for NVIDIA's INT4 program."""

from collections.abc import Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.int4.program import Tiling, mma_gemm_int4
from tileops_portable.int4.kernel import Int4Product
from tileops_portable.int4.problem import Int4Problem
from tileops_portable.target import ceil_div

MANY_TOKENS = 512
"""Fewer tokens do not sway the choice of a tile, so that a server compiles few programs."""

# By a block's tokens: tiles, depth, row warps and column warps, of a tall block and a short.
_SHAPES = {
    8: [(2, 128, 4, 2), (1, 128, 2, 4)],
    16: [(2, 128, 4, 2), (1, 128, 2, 4)],
    32: [(2, 64, 4, 2), (2, 64, 1, 4)],
    64: [(4, 64, 4, 1), (2, 64, 2, 2)],
}
_STAGES = 4
# Tall blocks reread the tokens less often, which is worth some idle processors.
_BUSY_SHARE = 0.6


class MmaGemmInt4(Int4Product):
    name = "mma_gemm_int4"

    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = Int4Problem(call), self.target_of(call.device)
        tokens = next((size for size in _SHAPES if problem.m <= size), max(_SHAPES))
        configs = []
        for tiles, depth, row_warps, column_warps in _SHAPES[tokens]:
            config = {
                "tokens": tokens,
                "tiles": tiles,
                "depth": depth,
                "row_warps": row_warps,
                "column_warps": column_warps,
                "stages": _STAGES,
                "scale_sums": tokens <= 16 and problem.span(depth) >= 32,
            }
            slot_bytes = 4 * _tiling(problem, config).slot_words
            configs.append(config | {"stages": min(_STAGES, target.shared_bytes // slot_bytes)})
        blocks = ceil_div(problem.n, _tiling(problem, configs[0]).rows)
        if problem.m >= MANY_TOKENS:
            blocks *= ceil_div(problem.m, tokens)
        return configs if blocks >= _BUSY_SHARE * target.processors else configs[::-1]

    def program(self, problem: Int4Problem, config: Config) -> Launcher:
        return self.target_of(problem.device).load(
            mma_gemm_int4,
            dtype=problem.dtype,
            has_bias=problem.has_bias,
            tiling=_tiling(problem, config),
        )


def _tiling(problem: Int4Problem, config: Config) -> Tiling:
    return Tiling(**config, span=problem.span(config["depth"]))
