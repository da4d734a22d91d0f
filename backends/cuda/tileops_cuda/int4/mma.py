"""`gemm_int4` on any NVIDIA card from Ampere on."""

from collections.abc import Sequence
from typing import NamedTuple

from tileops.backend import Config, Steps, programs_in
from tileops_cuda.hopper import WARP
from tileops_portable.authoring import ceil_div
from tileops_portable.int4.kernel import TILE_COLUMNS, TILE_ROWS, TILE_WORDS, TiledGemmInt4

program = programs_in("tileops_cuda.int4.programs")

VECTOR = 4
"""The words in 16 bytes."""
FEW_TOKENS = 8
"""With no more, this kernel is the fastest on Hopper too."""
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


class Tiling(NamedTuple):
    """A block's work, and where it lies in a slot: codes, then tokens, then scales."""

    tokens: int
    tiles: int
    """Of 16 rows, for each warp."""
    depth: int
    """A warp's columns in each slot."""
    row_warps: int
    column_warps: int
    stages: int
    span: int
    """So many columns in a row are known to share a scale."""
    scale_sums: bool

    @property
    def threads(self) -> int:
        return WARP * self.row_warps * self.column_warps

    @property
    def rows(self) -> int:
        return TILE_ROWS * self.tiles * self.row_warps

    @property
    def columns(self) -> int:
        return self.depth * self.column_warps

    @property
    def code_pitch(self) -> int:
        return self.columns // TILE_COLUMNS * TILE_WORDS

    @property
    def token_pitch(self) -> int:
        return self.columns // 2 + VECTOR

    @property
    def tokens_at(self) -> int:
        return self.rows // TILE_ROWS * self.code_pitch

    @property
    def scales_at(self) -> int:
        return self.tokens_at + self.tokens * self.token_pitch

    @property
    def slot_words(self) -> int:
        return self.scales_at + self.columns // self.span * self.rows

    @property
    def sum_pitch(self) -> int:
        return self.rows + VECTOR

    @property
    def shared_words(self) -> int:
        return max(self.stages * self.slot_words, self.column_warps * self.tokens * self.sum_pitch)


class MmaGemmInt4(TiledGemmInt4):
    name = "mma_gemm_int4"

    def _tiling(self, config: Config) -> Tiling:
        return Tiling(**config, span=self.span(config["depth"]))

    def configs(self) -> Sequence[Config]:
        tokens = next((size for size in _SHAPES if self.m <= size), max(_SHAPES))
        configs = []
        for tiles, depth, row_warps, column_warps, stages in _SHAPES[tokens]:
            config = {
                "tokens": tokens,
                "tiles": tiles,
                "depth": depth,
                "row_warps": row_warps,
                "column_warps": column_warps,
                "stages": stages,
                "scale_sums": tokens <= 16 and self.span(depth) >= 32,
            }
            fitting = self.target.shared_bytes // (4 * self._tiling(config).slot_words)
            configs.append(config | {"stages": min(stages, fitting)})

        def keeps_busy(config: Config) -> bool:
            blocks = ceil_div(self.n, self._tiling(config).rows)
            if self.m >= MANY_TOKENS:
                blocks *= ceil_div(self.m, tokens)
            return blocks >= _LEAST_BLOCKS[tokens] * self.target.processors

        default = next(filter(keeps_busy, configs), configs[-1])
        return sorted(configs, key=lambda config: config is not default)

    def steps(self, config: Config, step: Steps) -> None:
        multiply = program("mma:mma_gemm_int4", **self.static, tiling=self._tiling(config))
        step.launch(multiply, **self.operands(step))
