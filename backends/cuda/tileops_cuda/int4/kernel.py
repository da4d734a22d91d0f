"""Choose a tiling for the INT4 programs whose warps multiply on their own."""

from collections.abc import Mapping, Sequence

from tileops.backend import Call, Config, Launcher
from tileops_cuda.int4.program import Tiling, mma_gemm_int4
from tileops_portable.int4.kernel import Int4Product
from tileops_portable.int4.problem import Int4Problem
from tileops_portable.target import ProgramFactory, Target, ceil_div

Shapes = Mapping[int, Sequence[tuple[int, int, int, int]]]
"""By a block's tokens: tiles, depth, row warps and column warps, of a tall block and a short."""

MANY_TOKENS = 512
"""Fewer tokens do not sway the choice of a tile, so that a server compiles few programs."""

_SHAPES: Shapes = {
    8: [(2, 128, 4, 2), (1, 128, 2, 4)],
    16: [(2, 128, 4, 2), (1, 128, 2, 4)],
    32: [(2, 64, 4, 2), (2, 64, 1, 4)],
    64: [(4, 64, 4, 1), (2, 64, 2, 2)],
}
_STAGES = 4
_RESERVED_BYTES = 2048
# Tall blocks reread the tokens less often, which is worth some idle processors.
_BUSY_SHARE = 0.6


class MmaGemmInt4(Int4Product):
    name = "mma_gemm_int4"

    def configs(self, call: Call) -> Sequence[Config]:
        return tilings(Int4Problem(call), self.target_of(call.device), _SHAPES)

    def program(self, problem: Int4Problem, config: Config) -> Launcher:
        return load_tiled(mma_gemm_int4, problem, self.target_of(problem.device), config)


def tilings(problem: Int4Problem, target: Target, shapes: Shapes) -> list[Config]:
    tokens = next((size for size in shapes if problem.m <= size), max(shapes))
    configs: list[Config] = []
    for tiles, depth, row_warps, column_warps in shapes[tokens]:
        config = {
            "tokens": tokens,
            "tiles": tiles,
            "depth": depth,
            "row_warps": row_warps,
            "column_warps": column_warps,
            "stages": _STAGES,
            "scale_sums": tokens <= 16 and problem.span(depth) >= 32,
        }
        room = (target.shared_bytes - _RESERVED_BYTES) // (4 * _tiling(problem, config).slot_words)
        configs.append(config | {"stages": min(_STAGES, room)})
    blocks = ceil_div(problem.n, _tiling(problem, configs[0]).rows)
    if problem.m >= MANY_TOKENS:
        blocks *= ceil_div(problem.m, tokens)
    return configs if blocks >= _BUSY_SHARE * target.processors else configs[::-1]


def load_tiled(
    factory: ProgramFactory, problem: Int4Problem, target: Target, config: Config
) -> Launcher:
    tiling = _tiling(problem, config)
    return target.load(factory, dtype=problem.dtype, has_bias=problem.has_bias, tiling=tiling)


def _tiling(problem: Int4Problem, config: Config) -> Tiling:
    return Tiling(**config, span=problem.span(config["depth"]))
