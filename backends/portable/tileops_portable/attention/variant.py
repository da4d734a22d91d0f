"""What an attention program is compiled for, and the signature that follows from it."""

from typing import NamedTuple

import tilelang.language as T

from tileops_portable.language import Buffer, in_vectors, optional, strided

ALIGN = 8
"""Head sizes, and the strides of everything that has one, are multiples of this."""


class AttentionVariant(NamedTuple):
    """An optional input is its dtype, or None. Sizes, strides, head counts, the page size, the
    scale, `causal` and the window are run-time values.

    Packed sequences (`varlen`) are a batch of one, in which `q_bounds` and `k_bounds` are the
    cumulative lengths. Otherwise those two are `q_len` and `kv_start`.
    """

    dtype: str
    varlen: bool = False
    softcap: bool = False
    sinks: str | None = None
    q_bounds: str | None = None
    k_bounds: str | None = None
    kv_len: str | None = None
    block_table: str | None = None
    piece: int = 1
    """Blocks of keys start on a multiple of this, and so many keys in a row share a page."""

    @property
    def paged(self) -> bool:
        return self.block_table is not None

    @property
    def ragged_queries(self) -> bool:
        """Whether the tensors hold rows that a sequence must not use, which may be NaN."""
        return self.q_bounds is not None

    @property
    def ragged_keys(self) -> bool:
        return self.k_bounds is not None or self.kv_len is not None

    @property
    def ragged(self) -> bool:
        """Whether any length lies on the device."""
        return self.ragged_queries or self.ragged_keys

    @property
    def op(self) -> str:
        return "attention_varlen" if self.varlen else "attention"

    def tensors(self, dim: int | None, v_dim: int | None) -> tuple[Buffer, ...]:
        """The types of `q`, `k`, `v`, `out` and `lse`. A head size of None is a run-time value."""
        dims = dim or in_vectors("dim", ALIGN), v_dim or in_vectors("v_dim", ALIGN)
        q = strided("q", (None, None, None, dims[0]), self.dtype)
        batch, queries, heads, _ = q.shape
        k = strided("k", (None, None, None, dims[0]), self.dtype)
        return (
            q,
            k,
            strided("v", (*k.shape[:3], dims[1]), self.dtype),
            strided("out", (batch, queries, heads, dims[1]), self.dtype),
            strided("lse", (batch, heads, queries), "float32"),
        )

    def side_tensors(self) -> tuple[Buffer, ...]:
        """The types of `sinks`, `q_bounds`, `k_bounds`, `kv_len` and `block_table`."""
        names = ("sinks", "q_bounds", "k_bounds", "kv_len")
        table = optional(1, None)
        if self.block_table is not None:
            table = strided("block_table", (None, None), self.block_table)
        return *(optional(T.dynamic(f"{n}_size"), getattr(self, n)) for n in names), table


def like(name: str, tensor: Buffer) -> Buffer:
    """The type of a tensor's gradient, which has strides of its own."""
    return strided(name, tensor.shape, tensor.dtype)


def tile_width(dim: int) -> int:
    """Channels in a tile: the head size, padded with zeros to what a swizzled layout takes."""
    return -(-dim // 32) * 32
