"""Sums of exponentials over a row that arrives in chunks.

Each lane keeps its own maximum and rescales its own sum, so the chunks need no barrier.
"""

import tilelang.language as T
import torch

from tileops_portable.authoring import LOG2_E, RowTile
from tileops_portable.language import Buffer, Expr
from tileops_portable.rows.programs.tiling import alloc_lanes, wide

LOWEST = torch.finfo(torch.float32).min
"""Where a maximum starts. It is finite, so that a lane of -inf adds 0 and not NaN."""


def exp(value: Expr) -> Expr:
    return T.exp2(value * LOG2_E)


def log(value: Expr) -> Expr:
    return T.log2(value) * (1 / LOG2_E)


@T.macro
def raise_peaks(values: Buffer, columns: Expr, peaks: Buffer, sums: Buffer, tile: RowTile) -> None:
    """Take a chunk into each lane's maximum. Past so many `columns`, it is set to -inf."""
    before = alloc_lanes(tile)
    if columns < tile.shape[1]:
        for i, j in T.Parallel(*tile.shape):
            if j >= columns:
                values[i, j] = -T.infinity(values.dtype)
    for i, lane in T.Parallel(*peaks.shape):
        before[i, lane] = peaks[i, lane]
        for k in T.unroll(tile.held):
            peaks[i, lane] = T.max(peaks[i, lane], wide(values[i, tile.column(lane, k)]))
        sums[i, lane] *= exp(before[i, lane] - peaks[i, lane])


@T.macro
def share_peak(peaks: Buffer, sums: Buffer, peak: Buffer) -> None:
    """Find each row's maximum, and rescale its lanes' sums to that."""
    T.reduce_max(peaks, peak, dim=1)
    for i, lane in T.Parallel(*peaks.shape):
        sums[i, lane] *= exp(peaks[i, lane] - peak[i])
