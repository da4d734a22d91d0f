"""The portable kernels, with CDNA's configurations.

A compute unit runs four waves at once, so a block has four where its tile allows. Each wave needs
a 16×16 piece of every product, and has up to 512 registers in each lane. LDS is the scarce thing.
"""

from collections.abc import Sequence

from tileops.backend import Config, Recipes
from tileops_hip.target import WAVE
from tileops_portable.attention.kernel import (
    FlashAttention,
    FlashAttentionBackward,
    FlashDecode,
    MixedAttention,
)
from tileops_portable.attention.variant import MOST_CHANNELS, tile_width
from tileops_portable.kernels import PORTABLE
from tileops_portable.latent.attention import LatentAttention
from tileops_portable.latent.backward import SparseMLABackward, Tiling
from tileops_portable.latent.index_scores import IndexScores
from tileops_portable.matmul.gemm import FEW_ROWS, TiledGemm
from tileops_portable.matmul.linear_loss import LinearCrossEntropy
from tileops_portable.matmul.low_rank import LowRankGemm, LowRankGemmBackward
from tileops_portable.matmul.projections import JoinedGemm


class CdnaGemm(TiledGemm):
    def configs(self) -> Sequence[Config]:
        if self.m <= 16:
            tiles = [(16, 64, 128)]
        elif self.m <= FEW_ROWS or self.tiles(128, 128) < self.target.processors:
            tiles = [(64, 64, 64), (128, 128, 64)]
        else:
            tiles = [(128, 128, 64), (64, 64, 64)]
        # Loads are synchronous, so they overlap with other blocks' products: one stage leaves
        # those blocks the most room.
        block = {"stages": 1, "threads": 4 * WAVE}
        return [
            {"block_m": m, "block_n": n, "block_k": k, **block, "slices": slices}
            for m, n, k in tiles
            for slices in self.slicings(m, n)
        ]


class CdnaJoinedGemm(JoinedGemm, CdnaGemm):
    pass


class CdnaLowRankGemm(LowRankGemm):
    products = (CdnaGemm,)


class CdnaLowRankGemmBackward(LowRankGemmBackward):
    products = (CdnaGemm,)


class CdnaLinearCrossEntropy(LinearCrossEntropy):
    products = (CdnaGemm,)


class CdnaAttention(FlashAttention):
    def tiles(self) -> Sequence[tuple[int, int, int]]:
        return _attention_tiles(max(self.width, self.v_width))


class CdnaMixedAttention(MixedAttention):
    def tiles(self) -> Sequence[tuple[int, int, int]]:
        return _attention_tiles(max(self.width, self.v_width))


def _attention_tiles(width: int) -> Sequence[tuple[int, int, int]]:
    if width > MOST_CHANNELS:
        return [(64, 16, 4 * WAVE), (32, 16, 2 * WAVE), (16, 16, WAVE)]
    tall = [(128, 64, 4 * WAVE)] if width <= 128 else []
    return [*tall, (64, 64, 4 * WAVE), (64, 32, 4 * WAVE), (32, 16, 2 * WAVE)]


class CdnaDecode(FlashDecode):
    def configs(self) -> Sequence[Config]:
        configs = super().configs()
        block_m, block_n = configs[0]["block_m"], configs[0]["block_n"]
        tiles = 2 * (block_m * self.width + block_n * (self.width + self.v_width))
        fits = tiles < self.target.shared_bytes  # The lengths need a little LDS too.
        return [{**config, "block_m": block_m if fits else block_m // 2} for config in configs]


class CdnaAttentionBackward(FlashAttentionBackward):
    statistics_bytes = 0  # The program keeps them in registers.

    def configs(self) -> Sequence[Config]:
        if self.is_wide:
            return super().configs()
        width, v_width = self.width, self.v_width
        return [
            {"owned": owned, "walked": walked}
            for owned, walked in ((64, 32), (32, 16))
            if 2 * owned * (max(width, v_width) + v_width) + 2 * walked * (width + v_width + 6)
            <= self.target.shared_bytes
        ]


class CdnaLatentAttention(LatentAttention):
    slots = 1  # A block of DeepSeek's keys takes 36 KiB.

    def configs(self) -> Sequence[Config]:
        (config,) = super().configs()
        # Where gfx950's LDS has room for 64 wide rows, its registers have not.
        spills = config["block_m"] == 64 and self.variant.v_dim > 256
        return [{**config, "block_m": 32} if spills else config]


class CdnaSparseMLABackward(SparseMLABackward):
    tilings = (Tiling(32, 32, 4 * WAVE), Tiling(16, 32, 2 * WAVE), Tiling(16, 16, WAVE))

    def configs(self) -> Sequence[Config]:
        return super().configs()[:1]


class CdnaIndexScores(IndexScores):
    def decline(self) -> str | None:
        reason = super().decline()
        if reason is None and not self.configs():
            return "a token's queries and a block of keys do not fit in the device's LDS"
        return reason

    def configs(self) -> Sequence[Config]:
        variant = self.variant
        tile_tokens = 1 if variant.block_table else max(64 // variant.heads, 1)
        # The block loads a vector of keys in each thread, and FP8 rows may have only two of them.
        narrow = variant.dtype == "float8_e4m3fn" and tile_width(variant.dim) % 64
        return [
            {"tile_tokens": tile_tokens, "block_n": n, "threads": n * (2 if narrow else 4)}
            for n in (64, 32)
            if self.fits(tile_tokens, n)
        ]


CDNA: Recipes = {
    **PORTABLE,
    "gemm": [CdnaGemm],
    "joined_gemm": [CdnaJoinedGemm],
    "gated_gemm": [],  # Its tiles would be too narrow for four waves, so it is composed.
    "low_rank_gemm": [CdnaLowRankGemm],
    "low_rank_gemm_backward": [CdnaLowRankGemmBackward],
    "linear_cross_entropy": [CdnaLinearCrossEntropy],
    "attention": [CdnaDecode, CdnaAttention, CdnaMixedAttention],
    "attention_backward": [CdnaAttentionBackward],
    "attention_varlen": [CdnaAttention, CdnaMixedAttention],
    "attention_varlen_backward": [CdnaAttentionBackward],
    "mla_decode": [CdnaLatentAttention],
    "sparse_mla": [CdnaLatentAttention],
    "sparse_mla_backward": [CdnaSparseMLABackward],
    "index_scores": [CdnaIndexScores],
}
