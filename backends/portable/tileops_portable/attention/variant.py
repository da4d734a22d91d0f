"""What an attention program is compiled for, and the sizes that it shares with its kernel."""

from typing import NamedTuple

ALIGN = 8
"""Head sizes, and the strides of everything that has one, are multiples of this."""
DECODE_SETUP = 2
"""What starting a sequence costs `flash_decode`, in blocks of keys."""
LSE_COLUMNS = 4
"""A partial row is its output and then its lse in base 2, padded to a whole vector."""
TASK_FIELDS = 4
"""The numbers that describe a task of a mixed batch."""
STAT_ROWS = 64
"""The backward pass pads each sequence's statistics to a multiple of so many queries."""
LSE, DELTA, SINK, NORM = range(4)
"""The planes of the statistics: the lse, delta, the row's share of `dsinks`, and with a bias, what
brings the row's weights to a sum of 1."""
OWNED = 64
"""The keys, or the queries, whose gradient a block owns by default: 16 for each warp."""
MOST_CHANNELS = 256
"""Of one result, that a warp's registers hold. A wider head's result is found in two halves."""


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
    bias: str | None = None
    """A boolean one is `uint8`."""
    fp8: str = ""
    scaled: str = ""
    """Which of "qkv" reach the program in FP8, and which have a scale."""

    def dtype_of(self, name: str) -> str:
        return "float8_e4m3fn" if name in self.fp8 else self.dtype

    @property
    def biased(self) -> bool:
        return self.bias is not None

    @property
    def has_scales(self) -> bool:
        return self.scaled != ""

    @property
    def planes(self) -> int:
        return NORM + self.biased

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


def tile_width(dim: int) -> int:
    """Channels in a tile: the head size, padded with zeros to what a swizzled layout takes."""
    return -(-dim // 32) * 32


def half_width(dim: int) -> int:
    return tile_width(-(-dim // 2))
