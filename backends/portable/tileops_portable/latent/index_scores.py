"""`index_scores`: a block takes a few tokens and one chunk of the keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tileops.backend import Config, Steps
from tileops_portable.attention.variant import tile_width
from tileops_portable.authoring import (
    HALF_DTYPES,
    MAX_EXTENT,
    TileKernel,
    ceil_div,
    dtype_name,
    vector_of,
)
from tileops_portable.latent.attention import program

MAX_HEADS, MAX_DIM = 128, 256
_MIN_CHUNK = 256
# Blocks for each processor, and the most keys for one. A paged block starts with three loads that
# wait for each other, so it needs longer chunks.
_DENSE_SPLIT, _PAGED_SPLIT = (12, 2048), (3, 1536)


class ScoresVariant(NamedTuple):
    dtype: str
    dim: int
    heads: int
    """A power of two. The heads that a call lacks read as 0."""
    start: str
    end: str
    scaled: bool
    block_table: str | None


class IndexScores(TileKernel):
    name = "tiled_index_scores"
    arguments = ("q", "k", "weights", "start", "end", "k_scale", "block_table")
    dtypes = (*HALF_DTYPES, torch.float8_e4m3fn)
    asserts_bounds = True
    fewest_heads = 16
    wgmma = False

    def prepare(self) -> None:
        _, self.heads, dim = self.first.shape
        self.tokens, self.keys = self.outputs["scores"].shape
        self.variant = ScoresVariant(
            dtype=self.dtype,
            dim=dim,
            heads=max(1 << (self.heads - 1).bit_length(), self.fewest_heads),
            start=dtype_name(self.inputs["start"].dtype),
            end=dtype_name(self.inputs["end"].dtype),
            scaled="k_scale" in self.inputs,
            block_table=self.dtype_of("block_table"),
        )

    def decline(self) -> str | None:
        if self.heads > MAX_HEADS or self.variant.dim > MAX_DIM:
            found = f"{self.heads} of {self.variant.dim}"
            return f"it takes up to {MAX_HEADS} heads of {MAX_DIM}, not {found}"
        if self.keys > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT} keys, not {self.keys}"
        return super().decline()

    def fits(self, tile_tokens: int, block_n: int) -> bool:
        rows = block_n + tile_tokens * self.variant.heads + 4
        return 2 * tile_width(self.variant.dim) * rows <= self.target.shared_bytes

    def configs(self) -> Sequence[Config]:
        tile_tokens = 1 if self.variant.block_table else MAX_HEADS // self.variant.heads
        # Registers hold the products and the next keys.
        wide = self.variant.dim > 128 or tile_tokens * self.variant.heads > 64
        return [
            {"tile_tokens": tile_tokens, "block_n": block_n, "threads": 128}
            for block_n in ((64,) if wide else (128, 64))
            if self.fits(tile_tokens, block_n)
        ]

    def steps(self, config: Config, step: Steps) -> None:
        tile_tokens = config["tile_tokens"]
        each = ceil_div(self.tokens * self.keys, tile_tokens * self.target.processors)
        blocks, longest = _PAGED_SPLIT if self.variant.block_table else _DENSE_SPLIT
        chunk = min(ceil_div(each, blocks * _MIN_CHUNK) * _MIN_CHUNK, longest)
        score = program(
            "index_scores:index_scores", variant=self.variant, wgmma=self.wgmma, **config
        )
        step.launch(score, **self.operands(step, tile_tokens, chunk))

    def operands(self, step: Steps, tile_tokens: int, chunk: int) -> dict[str, Any]:
        q, k = self.first, self.inputs["k"]
        pool = (1, *k.shape[:-1])[-2:]  # Keys that are not paged come as one page.
        plain = ("weights", "start", "end", "block_table")
        return {
            "q": step.read(q, align=vector_of(q)),
            "k": step.read(k, (*pool, k.shape[-1]), vector_of(q)),
            "k_scale": step.read(self.inputs.get("k_scale"), pool),
            **{name: step.read(self.inputs.get(name)) for name in plain},
            "scores": self.outputs["scores"],
            "chunk": chunk,
            "items": ceil_div(self.tokens, tile_tokens) * ceil_div(self.keys, chunk),
        }
