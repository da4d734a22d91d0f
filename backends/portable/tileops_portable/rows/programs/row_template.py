"""One program for operators that sum over a row, and then map each element with that sum.

Memory is the bound, so a row waits on the chip between its one read and its write: in registers,
and its earlier chunks in shared memory. Only what fits in neither is read again, latest first,
while it is still in L2. A row that long has a processor to itself, which would only read and then
only write. So its block takes many rows in turn, and writes out a waiting chunk of one row while
the chunk that takes its place is on its way.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from tileops_portable.authoring import (
    RowTile,
)
from tileops_portable.authoring.templates import Options, RowOperator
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
from tileops_portable.rows.programs import formulas
from tileops_portable.rows.programs.exponentials import LOWEST, raise_peaks, share_peak
from tileops_portable.rows.programs.tiling import alloc_lanes, alloc_rows, prefetch, wide


def row_program(
    operator: type[RowOperator],
    options: Options,
    paired: bool,
    dtype: str,
    vector: int,
    tile: RowTile,
    streamed: bool,
    kept: int,
) -> Any:
    """The width is a run-time multiple of `vector`. If `streamed`, it spans several chunks, of
    which the first `kept` wait in shared memory."""
    count, width = T.dynamic("count"), in_vectors("vectors", vector)
    exponential, per_row = operator.exponential, operator.per_row
    First, Out = strided("first", (count, width), dtype), strided("out", (count, width), dtype)
    Second = strided("second", (count, width), dtype) if paired else optional(1, None)
    Third, Fourth = (optional(count, dtype if n < per_row else None) for n in range(2))
    (rows, chunk), lanes = tile.shape, tile.lanes

    def elements(tiles: Sequence[Buffer], i: Expr, j: Expr, peak: Expr) -> list[Expr]:
        values = [wide(source[i, j]) for source in tiles[: 1 + paired]]
        values += [source[i] for source in tiles[2 : 2 + per_row]]
        values += options.given(*tiles[4:])
        return [values[0] - peak, *values[1:]] if exponential else values

    def term(tiles: Sequence[Buffer], i: Expr, j: Expr, peak: Expr, columns: Expr) -> Expr:
        found = operator.term(formulas, *elements(tiles, i, j, peak))
        if exponential or operator.zeros_add_nothing:  # Past a row's end lie -inf, or zeros.
            return found
        return T.if_then_else(j < columns, found, T.float32(0))

    @T.macro
    def load(tensors: Sequence[Buffer], tiles: Sequence[Buffer], row: Expr, c: Expr) -> None:
        T.copy(window(tensors[0], 0, row, c * chunk, tile.shape), tiles[0])
        if paired:
            T.copy(window(tensors[1], 0, row, c * chunk, tile.shape), tiles[1])

    @T.macro
    def move(sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        T.copy(sources[0], targets[0])
        if paired:
            T.copy(sources[1], targets[1])

    def row_at(turn: Expr, block: Expr, blocks: Expr) -> Expr:
        if not kept:
            return block * rows
        row = opaque(turn * blocks + block)
        T.evaluate(T.assume(T.And(row >= 0, row < count)))
        return row

    def places(waiting: Buffer, c: Expr) -> list[Buffer]:
        return [waiting[c, n, :, :] for n in range(1 + paired)]

    @T.macro
    def alloc_tiles(tensors: Sequence[Buffer], row: Expr) -> Sequence[Buffer]:
        """Room for a chunk of each matrix, then the rows' own values, and the numbers."""
        values, others = alloc_rows(tile, dtype), alloc_rows(tile, dtype)
        thirds = T.alloc_fragment((rows,), "float32")
        fourths = T.alloc_fragment((rows,), "float32")
        if per_row > 0:
            for i in T.Parallel(rows):
                thirds[i] = tensors[2][row + i]
                if per_row > 1:
                    fourths[i] = tensors[3][row + i]
        return values, others, thirds, fourths, tensors[4], tensors[5], tensors[6]

    @T.macro
    def write(
        tiles: Sequence[Buffer], sums: Sequence[Buffer], out: Buffer, row: Expr, c: Expr
    ) -> None:
        for i, j in T.Parallel(rows, chunk):
            tiles[0][i, j] = operator.result(
                formulas, sums[0][i], *elements(tiles, i, j, sums[1][i])
            )
        T.copy(tiles[0], window(out, 0, row, c * chunk, tile.shape))

    @T.macro
    def release(
        tensors: Sequence[Buffer], waiting: Buffer, sums: Sequence[Buffer], row: Expr, c: Expr
    ) -> None:
        tiles = alloc_tiles(tensors, row)
        move(places(waiting, c), tiles)
        write(tiles, sums, tensors[-1], row, c)

    @T.prim_func
    def program(
        first: First,
        second: Second,
        third: Third,
        fourth: Fourth,
        out: Out,
        p: T.float32,
        q: T.float32,
        r: T.float32,
        blocks: T.int32,
    ) -> None:
        T.annotate_pass_configs({**QUICK_PROVER, "tl.enable_fast_math": operator.fast_math})
        with T.Kernel(blocks if kept else T.ceildiv(count, rows), threads=tile.threads) as block:
            T.annotate_min_blocks_per_sm(1024 // tile.threads)
            if vector > 1:
                assume_aligned(first, out)
                if paired:
                    assume_aligned(second)
            waiting = T.alloc_shared((max(kept, 1), 1 + paired, rows, chunk), dtype)
            lane_peak, lane_total = alloc_lanes(tile), alloc_lanes(tile)
            peak = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            tensors, sums = (first, second, third, fourth, p, q, r, out), (total, peak)
            chunks = T.ceildiv(width, chunk) if streamed else 1
            turns = divide(count - block + blocks - 1, blocks) if kept else 1

            if exponential:
                T.clear(peak)
            T.clear(total)
            for turn in T.serial(turns):
                row = row_at(turn, block, blocks)
                tiles = alloc_tiles(tensors, row)
                T.fill(lane_peak, LOWEST)
                T.clear(lane_total)
                for c in T.serial(chunks):
                    load(tensors, tiles, row, c)
                    if streamed and exponential:  # Or memory would idle during the arithmetic.
                        prefetch(first, row, (c + 1) * chunk, tile)
                    if kept > 0:
                        if c < kept:
                            if turn > 0:
                                release(tensors, waiting, sums, row_at(turn - 1, block, blocks), c)
                            move(tiles, places(waiting, c))
                    if exponential:
                        raise_peaks(tiles[0], width - c * chunk, lane_peak, lane_total, tile)
                        if not streamed:  # The result can then reuse each exponential.
                            T.reduce_max(lane_peak, peak, dim=1)
                    for i, lane in T.Parallel(rows, lanes):
                        for k in T.unroll(tile.held):
                            shift = lane_peak[i, lane] if streamed else peak[i]
                            lane_total[i, lane] += term(
                                tiles, i, tile.column(lane, k), shift, width - c * chunk
                            )
                if kept > 0 and exponential:
                    prefetch(first, row + blocks, 0, tile)
                if exponential and streamed:
                    share_peak(lane_peak, lane_total, peak)
                T.reduce_sum(lane_total, total, dim=1)

                for step in T.serial(chunks - kept):
                    if streamed:
                        if step > 0:
                            load(tensors, tiles, row, chunks - 1 - step)
                    write(tiles, sums, out, row, chunks - 1 - step)
            if kept > 0:
                for c in T.serial(kept):
                    release(tensors, waiting, sums, row_at(turns - 1, block, blocks), c)

    return program
