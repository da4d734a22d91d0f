"""The online softmax that every forward program shares."""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs.mask import QueryTile, mask_keys
from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import Buffer, Expr, opaque, warp_size

Scales = tuple[Expr, Expr]
"""What multiplies a score in the exponent, in base 2; and with a softcap, inside the tanh."""
LARGE = 2.0**10
"""From this size on, the rounding of a scaled score to float32 would show in its exponential."""
_HUGE = 1e38


@dataclass(frozen=True)
class Softmax:
    """A softmax taken one block of keys at a time, in base 2."""

    peak: Buffer
    """The unscaled score that the weights so far are relative to: the largest, or nearly."""
    rescale: Buffer
    """What the output so far must be multiplied by, after the latest step."""
    lane_peaks: Buffer
    lane_totals: Buffer
    """Each row is reduced in `_lanes()` independent chains, which only the end adds up."""


def least_float() -> Expr:
    """By its bits: HIP's source would get it with too few digits, and so above a bias of it."""
    return T.reinterpret(T.uint32(0xFF7FFFFF), "float32")


def _lanes() -> int:
    """The width of a tensor-core tile: a lane's columns all lie in one thread."""
    return warp_size() // 4


@T.macro
def alloc_softmax(rows: int) -> Softmax:
    peak = T.alloc_fragment((rows,), "float32")
    rescale = T.alloc_fragment((rows,), "float32")
    lane_peaks = T.alloc_fragment((rows, _lanes()), "float32")
    lane_totals = T.alloc_fragment((rows, _lanes()), "float32")
    return Softmax(peak, rescale, lane_peaks, lane_totals)


@T.macro
def reset_softmax(softmax: Softmax) -> None:
    T.fill(softmax.peak, least_float())  # Finite, so that a row with no key has no NaN.
    T.clear(softmax.lane_totals)


@T.macro
def apply_softcap(variant: AttentionVariant, scores: Buffer, scales: Scales) -> None:
    if variant.softcap:
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = T.tanh(scores[i, j] * scales[1])


@T.macro
def any_large(values: Buffer) -> Expr:
    """Whether any of the values that this thread holds is `LARGE`, or perhaps a neighbour's."""
    found = T.alloc_local((1,), "int32")
    found[0] = 0
    for i in T.Parallel(values.shape[0]):
        if T.abs(values[i]) >= LARGE:
            found[0] = 1
    # A branch that might split a warp would cost NVIDIA's compiler registers.
    return opaque(T.any_sync(found[0] != 0) if warp_size() == 32 else found[0]) != 0


@T.macro
def softmax_step(
    variant: AttentionVariant,
    softmax: Softmax,
    tile: QueryTile,
    scores: Buffer,
    key: Expr,
    scales: Scales,
    queries: Buffer = None,
) -> None:
    """For a program that has no scales on the device, and no bias."""
    apply_softcap(variant, scores, scales)
    add_block(softmax, tile, scores, key, scales[0], queries)


@T.macro
def add_block(
    softmax: Softmax,
    tile: QueryTile,
    scores: Buffer,
    key: Expr,
    scale_log2: Expr,
    queries: Buffer = None,
) -> None:
    """Turn the block of scores at `key` into unnormalised weights. The scale is positive."""
    mask_keys(tile, scores, key, -T.infinity("float32"), queries)
    shift = T.alloc_fragment((scores.shape[0],), "float32")
    raise_peaks(softmax, scores, shift, scale_log2, 0)
    exponentiate(softmax, scores, shift, scale_log2)


@T.macro
def find_lane_peaks(lane_peaks: Buffer, scores: Buffer) -> None:
    T.fill(lane_peaks, -T.infinity("float32"))
    for i, lane in T.Parallel(*lane_peaks.shape):
        for group in T.unroll(scores.shape[1] // _lanes()):
            lane_peaks[i, lane] = T.max(lane_peaks[i, lane], scores[i, group * _lanes() + lane])


@T.macro
def raise_peaks(
    softmax: Softmax, scores: Buffer, shift: Buffer, scale_log2: Expr, slack: float
) -> None:
    """Also set any `shift`, which is to be subtracted from each row's scaled scores. With `slack`,
    a peak stays until a weight would reach `2**slack`."""
    peak, rescale = softmax.peak, softmax.rescale
    rows, columns = scores.shape
    find_lane_peaks(softmax.lane_peaks, scores)
    T.copy(peak, rescale)
    T.reduce_max(softmax.lane_peaks, peak, dim=1, clear=False)
    for i in T.Parallel(rows):
        previous = rescale[i]
        if slack > 0:
            peak[i] = T.if_then_else((peak[i] - previous) * scale_log2 < slack, previous, peak[i])
        rescale[i] = T.exp2((previous - peak[i]) * scale_log2)
        if shift is not None:
            shift[i] = peak[i] * scale_log2
    # One fused multiply-add both scales and shifts a score, unless the shift is too large for
    # that to be exact. Then the peak is subtracted first, which costs an instruction more.
    if False if shift is None else any_large(shift):
        for i, j in T.Parallel(rows, columns):
            scores[i, j] -= T.if_then_else(T.abs(shift[i]) >= LARGE, peak[i], T.float32(0))
        for i in T.Parallel(rows):
            shift[i] = T.if_then_else(T.abs(shift[i]) >= LARGE, T.float32(0), shift[i])


@T.macro
def exponentiate(softmax: Softmax, scores: Buffer, shift: Buffer, scale_log2: Expr) -> None:
    for i, j in T.Parallel(*scores.shape):
        scores[i, j] = T.exp2(scores[i, j] * scale_log2 - shift[i])
    add_to_totals(softmax.lane_totals, scores, softmax.rescale)


@T.macro
def alloc_totals(rows: int) -> Buffer:
    return T.alloc_fragment((rows, _lanes()), "float32")


@T.macro
def add_to_totals(lane_totals: Buffer, weights: Buffer, rescale: Buffer = None) -> None:
    for i, lane in T.Parallel(*lane_totals.shape):
        if rescale is not None:
            lane_totals[i, lane] *= rescale[i]
        for group in T.unroll(weights.shape[1] // _lanes()):
            lane_totals[i, lane] += weights[i, group * _lanes() + lane]


@T.macro
def rescale_output(softmax: Softmax, output: Buffer) -> None:
    for i, j in T.Parallel(*output.shape):
        output[i, j] *= softmax.rescale[i]


def conclude(shift: Expr, total: Expr, live: Expr, sink: Expr) -> tuple[Expr, Expr]:
    """A row's normalising factor and natural lse, from its sum of weights and its sink or None."""
    no_key = T.Or(T.Not(live), total == 0)
    keys_lse = shift + T.log2(total)
    if sink is None:
        factor, lse, lone = 1 / total, keys_lse / LOG2_E, -T.infinity("float32")
    else:
        lone = T.cast(sink, "float32")
        gap = lone * LOG2_E - keys_lse
        factor = 1 / (total * (1 + T.exp2(gap)))
        lse = (T.max(keys_lse, lone * LOG2_E) + T.log2(1 + T.exp2(-T.abs(gap)))) / LOG2_E
    return T.if_then_else(no_key, T.float32(0), factor), T.if_then_else(no_key, lone, lse)


def conclude_row(
    variant: AttentionVariant,
    sinks: Buffer,
    head: Expr,
    scaled_peak: tuple[Expr, Expr],
    total: Expr,
    live: Expr,
) -> tuple[Expr, Expr]:
    """As `conclude`, from a row's peak and what multiplies that in the exponent."""
    (peak, scale_log2), sink = scaled_peak, None if variant.sinks is None else sinks[head]
    if not variant.biased:
        return conclude(peak * scale_log2, total, live, sink)
    # A bias near the least float32 would overflow in base 2. So large a peak is itself the lse.
    shift = T.max(T.min(peak, 2 * _HUGE), -2 * _HUGE) * scale_log2
    factor, lse = conclude(shift, total, live, sink)
    huge = T.And(T.abs(lse) > _HUGE, T.abs(lse) < T.infinity("float32"))
    return factor, T.if_then_else(huge, peak, lse)


@T.macro
def finish_softmax(
    variant: AttentionVariant,
    softmax: Softmax,
    tile: QueryTile,
    sinks: Buffer,
    lse: Buffer,
    corner: tuple[Expr, Expr, Expr],
    scale_log2: Expr,
    heads: int = 1,
) -> None:
    """Write the lse of the tile at `(batch, row, head)`, which holds the same queries of so many
    heads; `rescale` becomes the factor that normalises its output."""
    batch, row, head = corner
    queries = T.meta_var(softmax.peak.shape[0] // heads)
    total = T.alloc_fragment(softmax.peak.shape, "float32")
    row_lse = T.alloc_fragment(softmax.peak.shape, "float32")
    T.reduce_sum(softmax.lane_totals, total, dim=1)
    for i in T.Parallel(total.shape[0]):
        peak, live = (softmax.peak[i], scale_log2), i % queries < tile.live_rows
        factor, value = conclude_row(variant, sinks, head + i // queries, peak, total[i], live)
        softmax.rescale[i] = factor
        row_lse[i] = value
    for i in T.Parallel(total.shape[0]):
        if i % queries < tile.owned_rows:
            lse[batch, head + i // queries, row + i % queries] = row_lse[i]


@T.macro
def clear_padding(
    variant: AttentionVariant, tile: QueryTile, output: Buffer, queries: Buffer = None
) -> None:
    """A padding query may hold NaN, which a factor of 0 would keep."""
    if variant.ragged_queries:
        for i, j in T.Parallel(*output.shape):
            live = (i if queries is None else queries[i]) < tile.live_rows
            output[i, j] = T.if_then_else(live, output[i, j], T.float32(0))
