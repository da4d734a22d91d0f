"""What every attention program shares: its signature, its mask and the online softmax."""

from dataclasses import dataclass
from typing import NamedTuple

import tilelang.language as T

from tileops_portable.language import LOG2_E, Buffer, Expr, opaque, optional, strided


class AttentionVariant(NamedTuple):
    """What an attention program is compiled for. An optional input is its dtype, or None.

    Sizes, strides, head counts, the scale, `causal` and the window are run-time values.
    """

    dtype: str
    softcap: bool
    sinks: str | None
    q_len: str | None
    kv_start: str | None
    kv_len: str | None

    def signature(self, dim: int | None, v_dim: int | None) -> tuple[Buffer, ...]:
        """The types of `q`, `k`, `v`, `sinks`, `q_len`, `kv_start`, `kv_len`, `out` and `lse`."""
        q = strided("q", (None, None, None, dim), self.dtype)
        batch, queries, heads, dim = q.shape
        k = strided("k", (batch, None, None, dim), self.dtype)
        v = strided("v", (*k.shape[:3], v_dim), self.dtype)
        return (
            q,
            k,
            v,
            optional(heads, self.sinks),
            *(optional(batch, dtype) for dtype in (self.q_len, self.kv_start, self.kv_len)),
            strided("out", (batch, queries, heads, v.shape[3]), self.dtype),
            strided("lse", (batch, heads, queries), "float32"),
        )


@dataclass(frozen=True)
class TileMask:
    """Which keys a tile of queries sees. Key blocks count from the first key that it sees."""

    live_rows: Expr
    """The rows after these are padding."""
    first_key: Expr
    key_end: Expr
    """The end of the sequence's keys. Memory past it may hold anything."""
    blocks: Expr
    """At least one, so that a tile with no key takes the same path as any other."""
    low: Expr
    high: Expr
    """Row `i` sees the keys `low + i <= j < high + i`."""


def _length(lengths: Buffer, dtype: str | None, batch: Expr, default: Expr, limit: Expr) -> Expr:
    if dtype is None:
        return default
    return opaque(T.cast(T.max(T.min(lengths[batch], T.cast(limit, dtype)), 0), "int32"))


@T.macro
def mask_tile(
    variant: AttentionVariant,
    lengths: tuple[Buffer, Buffer, Buffer],
    sizes: tuple[Expr, Expr],
    reach: tuple[Expr, Expr],
    batch: Expr,
    first_row: Expr,
    tile: tuple[int, int],
) -> TileMask:
    """`sizes` are `(Sq, Sk)`; `reach` is how far a query sees behind and ahead of itself."""
    query_end = _length(lengths[0], variant.q_len, batch, sizes[0], sizes[0])
    key_start = _length(lengths[1], variant.kv_start, batch, 0, sizes[1])
    key_end = _length(lengths[2], variant.kv_len, batch, sizes[1], sizes[1])
    live_rows = opaque(T.min(query_end - first_row, tile[0]))
    low = opaque(key_end - query_end + first_row - reach[0])
    high = opaque(key_end - query_end + first_row + reach[1] + 1)
    first_key = opaque(T.max(key_start, low))
    seen = T.if_then_else(live_rows > 0, T.min(key_end, high + live_rows - 1) - first_key, 0)
    blocks = opaque(T.ceildiv(T.max(seen, 1), tile[1]))
    return TileMask(live_rows, first_key, key_end, blocks, low, high)


@T.macro
def apply_mask(mask: TileMask, scores: Buffer, key: Expr) -> None:
    """Set the hidden scores of the block at `key` to -inf. Most blocks have none."""
    rows, columns = scores.shape
    if key + columns > T.min(mask.high, mask.key_end):
        for i, j in T.Parallel(rows, columns):
            end = T.min(mask.high + i, mask.key_end) - key
            scores[i, j] = T.if_then_else(j < end, scores[i, j], -T.infinity("float32"))
    if key < mask.low + rows - 1:
        for i, j in T.Parallel(rows, columns):
            start = mask.low + i - key
            scores[i, j] = T.if_then_else(j >= start, scores[i, j], -T.infinity("float32"))


@T.macro
def apply_softcap(variant: AttentionVariant, scores: Buffer, cap_scale: Expr) -> None:
    """The cap itself multiplies later, as part of the softmax's scale."""
    if variant.softcap:
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = T.tanh(scores[i, j] * cap_scale)


@dataclass(frozen=True)
class Softmax:
    """A softmax taken one block of keys at a time, in base 2."""

    peak: Buffer
    """The largest score so far, unscaled."""
    shift: Buffer
    """The scaled peak that the weights so far are relative to; 0 while there is no key."""
    rescale: Buffer
    """What the output so far must be multiplied by, after the latest step."""
    lane_peaks: Buffer
    lane_totals: Buffer
    """Each row is reduced in `_LANES` independent chains, which only the end adds up."""


# The width of a tensor-core tile: a lane's columns all lie in one thread.
_LANES = 8


@T.macro
def alloc_softmax(rows: int) -> Softmax:
    peak = T.alloc_fragment((rows,), "float32")
    shift = T.alloc_fragment((rows,), "float32")
    rescale = T.alloc_fragment((rows,), "float32")
    lane_peaks = T.alloc_fragment((rows, _LANES), "float32")
    lane_totals = T.alloc_fragment((rows, _LANES), "float32")
    return Softmax(peak, shift, rescale, lane_peaks, lane_totals)


@T.macro
def reset_softmax(softmax: Softmax) -> None:
    T.fill(softmax.peak, -T.infinity("float32"))
    T.clear(softmax.shift)
    T.clear(softmax.lane_totals)


@T.macro
def softmax_step(softmax: Softmax, scores: Buffer, scale_log2: Expr) -> None:
    """Turn a block of scores into unnormalised weights, in place. The scale is positive."""
    peak, shift, rescale = softmax.peak, softmax.shift, softmax.rescale
    lane_peaks, lane_totals = softmax.lane_peaks, softmax.lane_totals
    rows, columns = scores.shape
    T.fill(lane_peaks, -T.infinity("float32"))
    for i, lane in T.Parallel(rows, _LANES):
        for group in T.unroll(columns // _LANES):
            lane_peaks[i, lane] = T.max(lane_peaks[i, lane], scores[i, group * _LANES + lane])
    T.copy(peak, rescale)
    T.reduce_max(lane_peaks, peak, dim=1, clear=False)
    for i in T.Parallel(rows):
        empty = peak[i] == -T.infinity("float32")
        previous = T.if_then_else(rescale[i] == -T.infinity("float32"), rescale[i], shift[i])
        shift[i] = T.if_then_else(empty, T.float32(0), peak[i] * scale_log2)
        rescale[i] = T.exp2(previous - shift[i])
    for i, j in T.Parallel(rows, columns):
        scores[i, j] = T.exp2(scores[i, j] * scale_log2 - shift[i])
    for i, lane in T.Parallel(rows, _LANES):
        lane_totals[i, lane] *= rescale[i]
        for group in T.unroll(columns // _LANES):
            lane_totals[i, lane] += scores[i, group * _LANES + lane]


@T.macro
def rescale_output(softmax: Softmax, output: Buffer) -> None:
    for i, j in T.Parallel(*output.shape):
        output[i, j] *= softmax.rescale[i]


@T.macro
def finish_softmax(
    variant: AttentionVariant,
    softmax: Softmax,
    mask: TileMask,
    sinks: Buffer,
    lse: Buffer,
    place: tuple[Expr, Expr, Expr],
) -> None:
    """Write the lse of the tile at `(batch, head, first row)`; `rescale` becomes the factor that
    normalises its output."""
    batch, head, first_row = place
    shift, rescale = softmax.shift, softmax.rescale
    total = T.alloc_fragment(shift.shape, "float32")
    row_lse = T.alloc_fragment(shift.shape, "float32")
    T.reduce_sum(softmax.lane_totals, total, dim=1)
    for i in T.Parallel(total.shape[0]):
        no_key = T.Or(i >= mask.live_rows, total[i] == 0)
        keys_lse = T.if_then_else(no_key, -T.infinity("float32"), shift[i] + T.log2(total[i]))
        if variant.sinks is None:
            rescale[i] = T.if_then_else(no_key, T.float32(0), 1 / total[i])
            row_lse[i] = keys_lse / LOG2_E
        else:
            sink = T.cast(sinks[head], "float32")
            gap = sink * LOG2_E - keys_lse
            both = T.max(keys_lse, sink * LOG2_E) + T.log2(1 + T.exp2(-T.abs(gap)))
            rescale[i] = T.if_then_else(no_key, T.float32(0), 1 / (total[i] * (1 + T.exp2(gap))))
            row_lse[i] = T.if_then_else(no_key, sink, both / LOG2_E)
    for i in T.Parallel(total.shape[0]):
        lse[batch, head, first_row + i] = row_lse[i]


@T.macro
def normalise_output(
    variant: AttentionVariant, softmax: Softmax, mask: TileMask, output: Buffer
) -> None:
    rescale_output(softmax, output)
    if variant.q_len is not None:  # A padding query may hold NaN, which a factor of 0 keeps.
        for i, j in T.Parallel(*output.shape):
            output[i, j] = T.if_then_else(i < mask.live_rows, output[i, j], T.float32(0))
