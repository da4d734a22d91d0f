"""Cross entropy and its backward. Memory is the bound, and each reads the logits once.

The forward streams a row through registers and keeps only its log-sum-exp; a second launch adds up
the rows' losses in order, and counts them. With that log-sum-exp, the backward is elementwise.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require
from tileops_portable.authoring import RowTile
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    divide,
    in_vectors,
    opaque,
    optional,
    strided,
    window,
)
from tileops_portable.rows.cross_entropy import Variant
from tileops_portable.rows.programs.exponentials import LOWEST, exp, log, raise_peaks, share_peak
from tileops_portable.rows.programs.tiling import alloc_lanes, alloc_rows, wide

PASSES = {**QUICK_PROVER, "tl.enable_fast_math": True}


def is_counted(target: Buffer, row: Expr, ignored: Expr) -> Expr:
    return T.cast(target[row], "int64") != ignored


def class_of(target: Buffer, row: Expr, width: Expr) -> Expr:
    """A row's class, or -1 if there is no such class."""
    found = T.cast(target[row], "int64")
    return T.if_then_else(T.And(found >= 0, found < width), T.cast(found, "int32"), -1)


@T.macro
def add_up(
    losses: Buffer, target: Buffer, out: Buffer, counted: Buffer, ignored: Expr, mean: Expr
) -> None:
    tile = RowTile(1024, 1, 4)
    count, step = losses.shape[0], tile.shape[1]
    with T.Kernel(1, threads=tile.threads):
        sums, flags = alloc_rows(tile, "float32"), alloc_rows(tile, "int32")
        total, rows = T.alloc_fragment((1,), "float32"), T.alloc_fragment((1,), "int32")
        T.clear(sums)
        T.clear(flags)
        for c in T.serial(T.ceildiv(count, step)):
            for i, j in T.Parallel(1, step):
                sums[i, j] += losses[c * step + j]
                counts = T.And(c * step + j < count, is_counted(target, c * step + j, ignored))
                flags[i, j] += T.if_then_else(counts, 1, 0)
        T.reduce_sum(sums, total, dim=1)
        T.reduce_sum(flags, rows, dim=1)
        for i in T.Parallel(1):
            out[i] = total[i] / T.if_then_else(mean != 0, wide(rows[i]), T.float32(1))
            counted[i] = rows[i]


def cross_entropy(variant: Variant, streamed: bool, reduced: bool) -> Any:
    dtype, target_dtype, loss_dtype, vector, tile = variant
    count, width = T.dynamic("count"), in_vectors("vectors", vector)
    Logits, Target = strided("logits", (count, width), dtype), T.Tensor((count,), target_dtype)
    Out, Lse = T.Tensor((1 if reduced else count,), loss_dtype), T.Tensor((count,), "float32")
    Counted = optional(1, "int32" if reduced else None)
    Losses = optional(count, "float32" if reduced else None)
    rows, chunk = tile.shape

    @T.prim_func
    def program(
        logits: Logits,
        target: Target,
        out: Out,
        lse: Lse,
        counted: Counted,
        losses: Losses,
        ignored: T.int64,
        mean: T.int32,
    ) -> None:
        T.annotate_pass_configs(PASSES)
        with T.Kernel(T.ceildiv(count, rows), threads=tile.threads) as block:
            T.annotate_min_blocks_per_sm(1024 // tile.threads)
            if vector > 1:
                assume_aligned(logits)
            values, peaks, sums = alloc_rows(tile, dtype), alloc_lanes(tile), alloc_lanes(tile)
            peak = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            picked = T.alloc_fragment((rows,), "float32")
            column = T.alloc_fragment((rows,), "int32")
            # A long row has the block to itself, and is not read if it is ignored.
            long_row = T.if_then_else(
                is_counted(target, block, ignored), T.ceildiv(width, chunk), 0
            )
            chunks = opaque(long_row) if streamed else 1

            for i in T.Parallel(rows):
                column[i] = class_of(target, block * rows + i, width)
            T.fill(peaks, LOWEST)
            T.clear(sums)
            for c in T.serial(chunks):
                T.copy(window(logits, 0, block * rows, c * chunk, tile.shape), values)
                raise_peaks(values, width - c * chunk, peaks, sums, tile)
                for i, lane in T.Parallel(rows, tile.lanes):
                    for k in T.unroll(tile.held):
                        sums[i, lane] += exp(wide(values[i, tile.column(lane, k)]) - peaks[i, lane])
            for i in T.Parallel(rows):
                picked[i] = logits[block * rows + i, column[i]]
            share_peak(peaks, sums, peak)
            T.reduce_sum(sums, total, dim=1)
            for i in T.Parallel(rows):
                counts = is_counted(target, block * rows + i, ignored)
                loss = T.if_then_else(counts, peak[i] - picked[i] + log(total[i]), T.float32(0))
                lse[block * rows + i] = T.if_then_else(
                    counts, peak[i] + log(total[i]), T.float32(0)
                )
                if reduced:
                    losses[block * rows + i] = loss
                else:
                    out[block * rows + i] = loss
                require(T.Or(column[i] >= 0, T.Not(counts)), "cross_entropy", "target")
        if reduced:
            add_up(losses, target, out, counted, ignored, mean)

    return program


def cross_entropy_backward(variant: Variant, mean: bool) -> Any:
    dtype, target_dtype, loss_dtype, vector, tile = variant
    count, width = T.dynamic("count"), in_vectors("vectors", vector)
    Logits, Out = strided("logits", (count, width), dtype), strided("out", (count, width), dtype)
    Target, Lse = T.Tensor((count,), target_dtype), T.Tensor((count,), "float32")
    Grad, Counted = (
        T.Tensor((T.dynamic("grads"),), loss_dtype),
        optional(1, "int32" if mean else None),
    )
    rows, chunk = tile.shape

    @T.prim_func
    def program(
        logits: Logits,
        target: Target,
        grad: Grad,
        lse: Lse,
        counted: Counted,
        out: Out,
        ignored: T.int64,
    ) -> None:
        T.annotate_pass_configs(PASSES)
        chunks = T.ceildiv(width, chunk)
        with T.Kernel(T.ceildiv(count, rows) * chunks, threads=tile.threads) as block:
            T.annotate_min_blocks_per_sm(1024 // tile.threads)
            if vector > 1:
                assume_aligned(logits, out)
            values = alloc_rows(tile, dtype)
            shift = T.alloc_fragment((rows,), "float32")
            factor = T.alloc_fragment((rows,), "float32")
            column = T.alloc_fragment((rows,), "int32")
            counts = T.alloc_fragment((rows,), "int32")
            band = divide(block, chunks)
            row, start = band * rows, opaque(block - band * chunks) * chunk
            T.assume(row >= 0)
            T.assume(row < count)
            T.assume(start >= 0)

            T.copy(window(logits, 0, row, start, tile.shape), values)
            for i in T.Parallel(rows):
                shift[i] = lse[row + i]
                upstream = wide(grad[T.min(row + i, grad.shape[0] - 1)])
                factor[i] = upstream / wide(counted[0]) if mean else upstream
                column[i] = class_of(target, row + i, width) - start
                counts[i] = T.if_then_else(is_counted(target, row + i, ignored), 1, 0)
            for i, j in T.Parallel(rows, chunk):
                chosen = T.if_then_else(j == column[i], T.float32(1), T.float32(0))
                slope = exp(wide(values[i, j]) - shift[i]) - chosen
                values[i, j] = T.if_then_else(counts[i] != 0, slope * factor[i], T.float32(0))
            T.copy(values, window(out, 0, row, start, tile.shape))

    return program
