"""The online softmax of Hopper's programs, in as few instructions as it can take.

A row keeps its peak until a score passes it by `SLACK`, as in FlashAttention-4. Most blocks then
need no shuffles and leave the output unscaled, and all that is rare shares one branch: a new peak,
a mask, a huge score or a negative scale.

Even a block's largest score is dear to find, and `add_block_hopefully` does without it.
"""

import tilelang.language as T

from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.mask import QueryTile, hides_any_key, mask_keys
from tileops_portable.attention.programs.softmax import LARGE, Softmax
from tileops_portable.language import Buffer, Expr, opaque

SLACK = 6.0
"""Weights may reach `2**SLACK`."""
# A sum of many weights must seldom come near the limit of one, which float16 still holds.
_WIDE_SLACK = 14.0


@T.macro
def add_block(
    softmax: Softmax,
    tile: QueryTile,
    scores: Buffer,
    key: Expr,
    scale_log2: Expr,
    queries: Buffer = None,
    sign: Expr = None,
    first: bool = False,
) -> None:
    """As `online.add_block`, after multiplying the scores by any `sign`. A row's result is the
    same whichever way the branch goes, so it does not depend on the rows beside it."""
    shift = T.alloc_fragment((scores.shape[0],), "float32")
    block = T.meta_var((key, scale_log2, sign))
    if True if first else _is_unusual(softmax, tile, scores, shift, block):
        _mask(tile, scores, key, queries, sign)
        online.raise_peaks(softmax, scores, shift, scale_log2, SLACK)
    online.exponentiate(softmax, scores, shift, scale_log2)


@T.macro
def add_block_hopefully(
    softmax: Softmax,
    tile: QueryTile,
    tiles: tuple[Buffer, Buffer],
    key: Expr,
    scale_log2: Expr,
    queries: Buffer,
    sign: Expr,
    first: bool,
) -> None:
    """As `add_block`, from the first of the `tiles` into the second, which has 16 bits. It does not
    look for the peaks: it takes the weights with the old ones, and again if their sum is large."""
    scores, weights = tiles
    shift = T.alloc_fragment((scores.shape[0],), "float32")
    sums = online.alloc_totals(scores.shape[0])
    block = T.meta_var((key, scale_log2, sign))
    if True if first else _old_peaks_fail(softmax, tile, (scores, weights, shift, sums), block):
        _mask(tile, scores, key, queries, sign)
        online.raise_peaks(softmax, scores, shift, scale_log2, _WIDE_SLACK)
        _find_weights(scores, weights, shift, sums, scale_log2)
        for i, lane in T.Parallel(*sums.shape):
            softmax.lane_totals[i, lane] *= softmax.rescale[i]
    for i, lane in T.Parallel(*sums.shape):
        softmax.lane_totals[i, lane] += sums[i, lane]


@T.macro
def _mask(tile: QueryTile, scores: Buffer, key: Expr, queries: Buffer, sign: Expr) -> None:
    if sign is not None:
        if T.Not(sign > 0):
            for i, j in T.Parallel(*scores.shape):
                scores[i, j] *= sign
    mask_keys(tile, scores, key, -T.infinity("float32"), queries)


@T.macro
def _find_weights(
    scores: Buffer, weights: Buffer, shift: Buffer, sums: Buffer, scale_log2: Expr
) -> None:
    unrounded = T.alloc_fragment(scores.shape, "float32")
    for i, j in T.Parallel(*scores.shape):
        unrounded[i, j] = T.exp2(scores[i, j] * scale_log2 - shift[i])
    T.fill(sums, -0.0)  # Unlike 0, it costs no addition.
    online.add_to_totals(sums, unrounded)
    T.copy(unrounded, weights)


@T.macro
def _old_peaks_fail(
    softmax: Softmax, tile: QueryTile, tiles: tuple[Buffer, ...], block: tuple[Expr, ...]
) -> Expr:
    """For any row of this warp. If not, the weights, their sums and `rescale` are ready."""
    scores, weights, shift, sums = tiles
    key, scale_log2, sign = T.meta_var(block)
    found = T.alloc_local((1,), "int32")
    found[0] = 1
    if T.Not(hides_any_key(tile, key, scores.shape[1])):
        for i in T.Parallel(shift.shape[0]):
            shift[i] = softmax.peak[i] * scale_log2
            softmax.rescale[i] = 1
        _find_weights(scores, weights, shift, sums, scale_log2)
        found[0] = 0 if sign is None else T.cast(T.Not(sign > 0), "int32")
        for i, lane in T.Parallel(*sums.shape):
            large = T.Or(sums[i, lane] >= 2 ** (_WIDE_SLACK - 1), T.abs(shift[i]) >= LARGE)
            found[0] |= T.cast(large, "int32")
    return opaque(T.any_sync(found[0] != 0)) != 0


@T.macro
def add_block_unbranched(
    softmax: Softmax, tile: QueryTile, scores: Buffer, key: Expr, scale_log2: Expr, queries: Buffer
) -> None:
    """It always subtracts the peak first. That suits a program whose code overflows the
    instruction cache, where a branch costs more than an instruction for each score."""
    mask_keys(tile, scores, key, -T.infinity("float32"), queries)
    online.raise_peaks(softmax, scores, None, scale_log2, SLACK)
    for i, j in T.Parallel(*scores.shape):
        scores[i, j] = T.exp2((scores[i, j] - softmax.peak[i]) * scale_log2)
    online.add_to_totals(softmax.lane_totals, scores, softmax.rescale)


@T.macro
def rescale_output(softmax: Softmax, output: Buffer) -> None:
    """Only if a peak of this warp has moved."""
    found = T.alloc_local((1,), "int32")
    found[0] = 0
    for i in T.Parallel(softmax.rescale.shape[0]):
        found[0] |= T.cast(softmax.rescale[i] != 1, "int32")
    if opaque(T.any_sync(found[0] != 0)) != 0:
        online.rescale_output(softmax, output)


@T.macro
def _is_unusual(
    softmax: Softmax, tile: QueryTile, scores: Buffer, shift: Buffer, block: tuple[Expr, ...]
) -> Expr:
    """For any row of this warp. If not, `shift` and `rescale` are ready."""
    key, scale_log2, sign = T.meta_var(block)
    found = T.alloc_local((1,), "int32")
    found[0] = T.cast(hides_any_key(tile, key, scores.shape[1]), "int32")
    if sign is not None:
        found[0] |= T.cast(T.Not(sign > 0), "int32")
    online.find_lane_peaks(softmax.lane_peaks, scores)
    for i in T.Parallel(shift.shape[0]):
        shift[i] = softmax.peak[i] * scale_log2
        softmax.rescale[i] = 1
    for i, lane in T.Parallel(*softmax.lane_peaks.shape):
        rise = (softmax.lane_peaks[i, lane] - softmax.peak[i]) * scale_log2
        found[0] |= T.cast(T.Or(rise >= SLACK, T.abs(shift[i]) >= LARGE), "int32")
    return opaque(T.any_sync(found[0] != 0)) != 0
