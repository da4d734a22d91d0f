"""Between `linear_cross_entropy`'s products: turn each row of logits into its loss, and then, in
place, into its slopes. Memory is the bound, and the second pass finds much of its row in L2."""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require
from tileops_portable.authoring import RowTile
from tileops_portable.language import (
    Expr,
    assume_aligned,
    in_vectors,
    opaque,
    optional,
    strided,
    window,
)
from tileops_portable.matmul.gemm import ALIGN
from tileops_portable.rows.programs.cross_entropy import PASSES, add_up, class_of, is_counted
from tileops_portable.rows.programs.exponentials import LOWEST, exp, log, raise_peaks, share_peak
from tileops_portable.rows.programs.tiling import alloc_lanes, alloc_rows, wide

_TILE = RowTile(512, 4, ALIGN)


def _finished(scale: Expr, cap: Expr, logit: Expr) -> Expr:
    if cap is None:
        return wide(logit) * scale
    # The hardware's own tanh has too few digits for a logit of tens.
    return cap * (1 - 2 / (1 + exp(wide(logit) * (2 * scale / cap))))


def logit_slopes(dtype: str, target_dtype: str, capped: bool, emphasised: bool) -> Any:
    """The rows are padded from `classes` to a multiple of `ALIGN`, with slopes of 0. Each row
    also gets a 1 in `ones`, with which a product adds up the bias's gradient."""
    count, tile, chunk = T.dynamic("count"), _TILE, _TILE.shape[1]
    Logits = strided("logits", (count, in_vectors("vectors", ALIGN)), dtype)
    Target, Losses = T.Tensor((count,), target_dtype), T.Tensor((count,), "float32")
    Emphasis = optional(count, "float32" if emphasised else None)
    Ones = T.Tensor((T.dynamic("ones_size"),), dtype)

    @T.prim_func
    def program(
        logits: Logits,
        target: Target,
        emphasis: Emphasis,
        losses: Losses,
        ones: Ones,
        classes: T.int32,
        ignored: T.int64,
        scale: T.float32,
        cap: T.float32,
        pulls: T.int32,
    ) -> None:
        T.annotate_pass_configs(PASSES)
        finished = partial(_finished, scale, cap if capped else None)
        with T.Kernel(count, threads=tile.threads) as row:
            T.annotate_min_blocks_per_sm(2)
            assume_aligned(logits)
            stored, values = alloc_rows(tile, dtype), alloc_rows(tile, "float32")
            peaks, sums = alloc_lanes(tile), alloc_lanes(tile)
            peak = T.alloc_fragment((1,), "float32")
            total = T.alloc_fragment((1,), "float32")
            picked = T.alloc_fragment((1,), "float32")
            counts = opaque(T.cast(is_counted(target, row, ignored), "int32"))
            column, chunks = opaque(class_of(target, row, classes)), T.ceildiv(classes, chunk)

            for i in T.Parallel(1):
                picked[i] = finished(logits[row, column])
            T.fill(peaks, LOWEST)
            T.clear(sums)
            for c in T.serial(opaque(chunks * counts)):
                T.copy(window(logits, 0, row, c * chunk, tile.shape), stored)
                for i, j in T.Parallel(1, chunk):
                    values[i, j] = finished(stored[i, j])
                raise_peaks(values, classes - c * chunk, peaks, sums, tile)
                for i, lane in T.Parallel(1, tile.lanes):
                    for k in T.unroll(tile.held):
                        sums[i, lane] += exp(values[i, tile.column(lane, k)] - peaks[i, lane])
            share_peak(peaks, sums, peak)
            T.reduce_sum(sums, total, dim=1)
            for i in T.Parallel(1):
                loss = peak[i] - picked[i] + log(total[i])
                losses[row + i] = T.if_then_else(counts != 0, loss, T.float32(0))
                ones[row + i] = 1
                require(T.Or(column >= 0, counts == 0), "linear_cross_entropy", "target")

            weight = emphasis[row] if emphasised else T.float32(1)
            for turn in T.serial(opaque(chunks * pulls)):
                start = opaque(chunks - 1 - turn) * chunk  # What was read last is still in L2.
                T.assume(start >= 0)
                T.copy(window(logits, 0, row, start, tile.shape), stored)
                for i, j in T.Parallel(1, chunk):
                    value = finished(stored[i, j])
                    chosen = T.if_then_else(start + j == column, T.float32(1), T.float32(0))
                    slope = (exp(value - peak[i]) * (1 / total[i]) - chosen) * weight
                    bend = 1 - value * value * (1 / (cap * cap)) if capped else 1.0
                    live = T.And(counts != 0, start + j < classes)
                    stored[i, j] = T.if_then_else(live, slope * bend, T.float32(0))
                T.copy(stored, window(logits, 0, row, start, tile.shape))

    return program


def total_loss(target_dtype: str) -> Any:
    count = T.dynamic("count")
    Losses, Target = T.Tensor((count,), "float32"), T.Tensor((count,), target_dtype)
    Out, Counted = T.Tensor((1,), "float32"), T.Tensor((1,), "int32")

    @T.prim_func
    def program(
        losses: Losses, target: Target, out: Out, counted: Counted, ignored: T.int64, mean: T.int32
    ) -> None:
        add_up(losses, target, out, counted, ignored, mean)

    return program
