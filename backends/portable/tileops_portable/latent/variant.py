"""What a program for latent attention is compiled for, and the signature that follows from it.

Latent attention is decode with one key head, whose value is the first `v_dim` channels of its key.
Sparse attention is the same thing again: each token is a sequence, and its indices are a table of
pages that hold one key each.
"""

from typing import NamedTuple

from tileops_portable.attention.shares import scratch_types
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.language import Buffer, optional, strided
from tileops_portable.target import round_up

MAX_WIDTH = 576
PANEL = 64
"""Tiles are padded with zeros to a multiple of so many channels."""
SCALED_CHANNELS = 128
CODES, SCALES, ROTARY = 512, 4, 64
"""A packed key: so many FP8 values, float32 scales and bfloat16 values, in this order."""


class LatentVariant(NamedTuple):
    """`kv_len` and `block_table` are those inputs' dtypes, or None."""

    dtype: str
    dim: int
    v_dim: int
    kv_len: str | None
    block_table: str | None
    packed: bool = False

    @property
    def sparse(self) -> bool:
        return self.kv_len is None

    @property
    def op(self) -> str:
        return "sparse_mla" if self.sparse else "mla_decode"

    @property
    def widths(self) -> tuple[int, int]:
        return round_up(self.dim, PANEL), round_up(self.v_dim, PANEL)

    @property
    def attention(self) -> AttentionVariant:
        return AttentionVariant(self.dtype, kv_len=self.kv_len, block_table=self.block_table)

    def signature(self) -> tuple[Buffer, ...]:
        """The types of `q`, `cache`, `scales`, `rotary`, `kv_len`, `block_table`, `out`, `lse`,
        `partials` and `directory`. A packed cache comes as three views."""
        q, _, _, out, lse = self.attention.tensors(self.dim, self.v_dim)
        caches = (
            strided("cache", (None, None, self.dim), self.dtype),
            optional(1, None),
            optional(1, None),
        )
        if self.packed:
            codes = strided("cache", (None, None, CODES), "float8_e4m3fn")
            caches = (
                codes,
                strided("scales", (*codes.shape[:2], SCALES), "float32"),
                strided("rotary", (*codes.shape[:2], ROTARY), "bfloat16"),
            )
        lengths = self.attention.side_tensors()[3:]
        return q, *caches, *lengths, out, lse, *scratch_types(self.widths[1])
