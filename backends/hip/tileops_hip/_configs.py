"""CDNA's configurations. A class here takes the place of the portable kernel of its name.

A compute unit runs four waves at once, so a block has four where its tile allows. Each wave needs
a 16×16 piece of every product, and has up to 512 registers in each lane. LDS is the scarce thing.
"""

from collections.abc import Sequence

from tileops.backend import Call, Config
from tileops_hip._target import WAVE
from tileops_portable.attention import kernel as attention
from tileops_portable.attention.problem import AttentionProblem, packed
from tileops_portable.attention.variant import tile_width
from tileops_portable.gemm import kernel as gemm
from tileops_portable.gemm.problem import GemmProblem
from tileops_portable.indexer import scores
from tileops_portable.latent import backward as latent_backward
from tileops_portable.latent import kernel as latent
from tileops_portable.latent.variant import PANEL
from tileops_portable.target import round_up


class TiledGemm(gemm.TiledGemm):
    def configs(self, call: Call) -> Sequence[Config]:
        problem, target = GemmProblem(call), self.target_of(call.device)
        if problem.m <= 16:
            tiles = [(16, 64, 128)]
        elif problem.m <= gemm.FEW_ROWS or problem.tiles(128, 128) < target.processors:
            tiles = [(64, 64, 64), (128, 128, 64)]
        else:
            tiles = [(128, 128, 64), (64, 64, 64)]
        # Loads are synchronous, so they overlap with other blocks' products: one stage leaves
        # those blocks the most room.
        block = {"stages": 1, "threads": 4 * WAVE}
        return [
            {"block_m": m, "block_n": n, "block_k": k, **block, "slices": slices}
            for m, n, k in tiles
            for slices in problem.slicings(m, n, target.processors)
        ]


class FlashAttention(attention.FlashAttention):
    def configs(self, call: Call) -> Sequence[Config]:
        problem, limit = AttentionProblem(call), self.target_of(call.device).shared_bytes
        width, v_width = tile_width(problem.dim), tile_width(problem.v_dim)
        tall = [(128, 64)] if max(width, v_width) <= 128 else []
        return [
            {"block_m": m, "block_n": n, "threads": 4 * WAVE}
            for m, n in (*tall, (64, 64), (64, 32))
            if 2 * (m * max(width, v_width) + n * (width + v_width)) <= limit
        ][:2]


class FlashDecode(attention.FlashDecode):
    def configs(self, call: Call) -> Sequence[Config]:
        configs = super().configs(call)
        block_m, block_n = configs[0]["block_m"], configs[0]["block_n"]
        problem, limit = AttentionProblem(call), self.target_of(call.device).shared_bytes
        width, v_width = tile_width(problem.dim), tile_width(problem.v_dim)
        # The lengths need a little LDS too.
        fits = 2 * (block_m * width + block_n * (width + v_width)) < limit
        return [{**config, "block_m": block_m if fits else block_m // 2} for config in configs]


class FlashAttentionBackward(attention.FlashAttentionBackward):
    def configs(self, call: Call) -> Sequence[Config]:
        problem, limit = AttentionProblem(call), self.target_of(call.device).shared_bytes
        width, v_width = tile_width(problem.dim), tile_width(problem.v_dim)
        return [
            {"owned": owned, "walked": walked}
            for owned, walked in ((64, 32), (32, 16))
            if 2 * owned * (max(width, v_width) + v_width) + 2 * walked * (width + v_width + 4)
            <= limit
        ][:2]


PackedFlashAttention = packed(FlashAttention)
PackedFlashAttentionBackward = packed(FlashAttentionBackward)


class MLADecode(latent.MLADecode):
    slots = 1  # A block of DeepSeek's keys takes 36 KiB.

    def configs(self, call: Call) -> Sequence[Config]:
        (config,) = super().configs(call)
        # Where gfx950's LDS has room for 64 wide rows, its registers have not.
        spills = config["block_m"] == 64 and call.options["v_dim"] > 256
        return [{**config, "block_m": 32} if spills else config]


class SparseMLA(MLADecode):
    arguments = latent.SparseMLA.arguments


class SparseMLABackward(latent_backward.SparseMLABackward):
    def configs(self, call: Call) -> Sequence[Config]:
        _, heads, dim = call.tensors["q"].shape
        widths = round_up(dim, PANEL), round_up(call.options["v_dim"], PANEL)
        limit = self.target_of(call.device).shared_bytes
        sizes = ((32, 32), (16, 32), (16, 16))
        return [
            tiling._asdict()
            for tiling in (latent_backward.Tiling(h, n, h * n // 256 * WAVE) for h, n in sizes)
            if tiling.shared_bytes(*widths) <= limit and tiling.heads < 2 * max(heads, 16)
        ][:1]


class IndexScores(scores.IndexScores):
    def decline(self, call: Call) -> str | None:
        reason = super().decline(call)
        if reason is None and not self.configs(call):
            return "a token's queries and a block of keys do not fit in the device's LDS"
        return reason

    def configs(self, call: Call) -> Sequence[Config]:
        variant, limit = self.variant(call), self.target_of(call.device).shared_bytes
        width = tile_width(variant.dim)
        tile_tokens = 1 if variant.block_table else max(64 // variant.heads, 1)
        # The block loads a vector of keys in each thread, and FP8 rows may have only two of them.
        narrow = variant.dtype == "float8_e4m3fn" and width % 64
        return [
            {"tile_tokens": tile_tokens, "block_n": n, "threads": n * (2 if narrow else 4)}
            for n in (64, 32)
            if 2 * width * (n + tile_tokens * variant.heads + 4) <= limit
        ][:2]
