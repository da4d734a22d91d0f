"""Exact top-k by radix selection. Reading the row is the bound: once from memory, then from L2.

A block owns a row or a part of one, and gives each score a 32-bit rank that falls as it rises.

- It counts the ranks in 4096 bins, and finds the bin that holds the k-th. It narrows that bin in
  the same way, until all of it is wanted or its scores are equal. Two passes nearly always do.
- A last pass sets a bit for each score before the bin, and another for each one in it. A thread
  then takes 32 columns' bits, and a prefix sum tells it where in the result they go.

No candidate is ever stored, so there is nothing that crowded scores could overflow.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require, within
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
    quotient,
    strided,
)
from tileops_portable.latent.topk import WORD, lap_length
from tileops_portable.rows.programs.tiling import alloc_rows

_BINS = 4096
_FIRST_SHIFT = 20
_NARROWING = 11
"""The bits that each later pass settles. It leaves room for a bin of the other ranks."""
_LINE = 64
_INFINITY_BITS = 0x7F800000
_UNRANKED = 0xFF000000
"""The rank of -inf. Every NaN's is higher still."""
_PASS_CONFIGS = {
    **QUICK_PROVER,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
}


def _rank(score: Expr) -> Expr:
    """0 for +inf. The two zeros meet in the middle, and a positive NaN wraps round to the top."""
    bits = T.reinterpret(score, "uint32")
    negative = T.reinterpret(score, "int32") < 0
    return T.if_then_else(negative, bits - T.uint32(1 << 23), T.uint32(_INFINITY_BITS) - bits)


def _ones(word: Expr) -> Expr:
    return T.cast(T.popcount(word), "int32")


@dataclass(frozen=True)
class _Line:
    """The part of a row that a block owns."""

    scores: Buffer
    row: Expr
    start: Expr
    length: Expr


@T.macro
def _load_ranks(line: _Line, start: Expr, tile: RowTile) -> Buffer:
    values = alloc_rows(tile, "float32")
    ranks = alloc_rows(tile, "uint32")
    for i, j in T.Parallel(*tile.shape):
        score = T.meta_var(line.scores[line.row, start + j])
        inside = start + j < line.scores.shape[1]
        values[i, j] = T.if_then_else(inside, score, -T.infinity("float32"))
    for i, j in T.Parallel(*tile.shape):
        ranks[i, j] = _rank(values[i, j])
    return ranks


@dataclass(frozen=True)
class _Counts:
    """Counts that become prefix sums. They lie in lines, as `T.cumsum` gives a line to one warp."""

    within: Buffer
    across: Buffer

    def before(self, index: Expr) -> Expr:
        line, column = index // _LINE, index % _LINE
        here = T.if_then_else(column > 0, self.within[line, T.max(column - 1, 0)], T.uint32(0))
        return self.across[line] - self.within[line, _LINE - 1] + here

    def through(self, index: Expr) -> Expr:
        line, column = index // _LINE, index % _LINE
        return self.across[line] - self.within[line, _LINE - 1] + self.within[line, column]


@T.macro
def _alloc_counts(size: int) -> _Counts:
    within = T.alloc_shared((size // _LINE, _LINE), "uint32")
    across = T.alloc_shared((size // _LINE,), "uint32")
    return _Counts(within, across)


@T.macro
def _add_up(counts: _Counts) -> None:
    T.sync_threads()
    T.cumsum(counts.within, dim=1)
    T.sync_threads()
    for line in T.Parallel(counts.across.shape[0]):
        counts.across[line] = counts.within[line, _LINE - 1]
    T.sync_threads()
    T.cumsum(counts.across)
    T.sync_threads()


@dataclass(frozen=True)
class _Cutoff:
    """Ranks before `first` are picked, and so are the leftmost `wanted` of the next `width`."""

    first: Expr
    width: Expr
    wanted: Expr


_FIRST, _WIDTH, _WANTED, _SETTLED = range(4)


@T.macro
def _find_cutoff(
    line: _Line, k: Expr, counts: _Counts, histogram: Buffer, tile: RowTile
) -> _Cutoff:
    threads, chunk = tile.threads, tile.shape[1]
    each = _BINS // threads
    state = T.alloc_shared((4,), "uint32")
    bins = T.alloc_fragment((threads, each), "int32")
    running = T.alloc_fragment((threads,), "int32")
    T.annotate_layout({bins: T.Fragment(bins.shape, forward_thread_fn=lambda i, j: i)})
    shift = T.alloc_var("int32", init=_FIRST_SHIFT)

    for _ in T.Parallel(1):
        state[_FIRST] = 0
        state[_WIDTH] = T.uint32(_UNRANKED)
        state[_WANTED] = T.min(k, line.length)
        state[_SETTLED] = T.if_then_else(k < line.length, 0, 1)
    T.sync_threads()
    while state[_SETTLED] == 0:
        first, width, wanted = state[_FIRST], state[_WIDTH], T.cast(state[_WANTED], "int32")
        step = T.cast(shift, "uint32")
        # One more bin takes every rank outside the range, which costs less than a branch.
        outside = T.cast(width >> step, "int32")
        T.clear(histogram)
        T.sync_threads()
        for part in T.serial(T.ceildiv(line.length, chunk)):
            ranks = _load_ranks(line, line.start + part * chunk, tile)
            for i, j in T.Parallel(*tile.shape):
                digit = T.min((ranks[i, j] - first) >> step, width >> step)
                T.atomic_add(histogram[T.cast(digit, "int32")], 1)
        T.sync_threads()

        for i, j in T.Parallel(threads, each):
            bins[i, j] = histogram[i * each + j]
        T.reduce_sum(bins, running, dim=1)
        for i in T.Parallel(threads):
            counts.within[i // _LINE, i % _LINE] = running[i]
        _add_up(counts)
        for i in T.Parallel(threads):
            running[i] = counts.before(i)
            if T.And(running[i] < wanted, wanted <= T.cast(counts.through(i), "int32")):
                for j in T.serial(each):
                    count = histogram[i * each + j]
                    if T.And(running[i] < wanted, wanted <= running[i] + count):
                        too_few = i * each + j == outside
                        exact = T.Or(wanted == running[i] + count, shift == 0)
                        state[_SETTLED] = T.if_then_else(T.Or(too_few, exact), 1, 0)
                        if T.Not(too_few):
                            state[_FIRST] = first + (T.cast(i * each + j, "uint32") << step)
                            state[_WIDTH] = T.uint32(1) << step
                            state[_WANTED] = wanted - running[i]
                    running[i] += count
        shift = T.max(shift - _NARROWING, 0)
        T.sync_threads()
    first, width, wanted = state[_FIRST], state[_WIDTH], T.cast(state[_WANTED], "int32")
    return _Cutoff(first, width, wanted)


@dataclass(frozen=True)
class _Result:
    """A block fills `k` places of its row of `indices`, from `first`."""

    indices: Buffer
    kept: Buffer | None
    """Takes the picked scores."""
    block_table: Buffer | None
    page: Expr
    last_page: Expr
    """The last whose slots int32 holds."""
    first: Expr
    k: Expr


@T.macro
def _put(line: _Line, result: _Result, place: Expr, column: Expr | None) -> None:
    at = T.meta_var((line.row, result.first + place))
    if column is None:
        result.indices[at] = -1
    elif result.block_table is None:
        result.indices[at] = column
    else:
        index = quotient(column, result.page)
        entry = result.block_table[line.row, index]
        slot = (T.cast(entry, "int32") - index) * result.page + column
        result.indices[at] = slot
        require(within(entry, 0, result.last_page), "topk_indices", "block_table")
    if result.kept is not None:
        result.kept[at] = (
            -T.infinity("float32") if column is None else line.scores[line.row, column]
        )


@T.macro
def _mark(ranks: Buffer, cutoff: _Cutoff, marks: Buffer, first_word: Expr, vector: int) -> None:
    """Set a bit in `marks[0]` for each rank before the cutoff's bin, and in `marks[1]` for each
    one in it. A vector's bits go together."""
    vectors = ranks.shape[1] // vector
    sure = T.alloc_fragment((vectors,), "uint32")
    either = T.alloc_fragment((vectors,), "uint32")
    T.clear(sure)
    T.clear(either)
    for j in tuple(range(vector)):
        for i in T.Parallel(vectors):
            rank = T.meta_var(ranks[0, i * vector + j])
            sure[i] += T.cast(rank < cutoff.first, "uint32") << j
            either[i] += T.cast(rank < cutoff.first + cutoff.width, "uint32") << j
    for i in T.Parallel(vectors):
        if either[i] != 0:
            word, bit = first_word + i * vector // WORD, T.cast(i * vector % WORD, "uint32")
            T.atomic_add(marks[0, word], sure[i] << bit)
            T.atomic_add(marks[1, word], (either[i] - sure[i]) << bit)


@T.macro
def _list_picks(
    marks: Buffer, counts: _Counts, wanted: Expr, skipped: Expr, columns: Buffer
) -> None:
    """Put the picked columns in order, as many as fit after the first `skipped`."""
    threads = marks.shape[1]
    pending = T.alloc_fragment((threads,), "uint32")
    place = T.alloc_fragment((threads,), "int32")
    room = T.alloc_fragment((threads,), "int32")
    for i in T.Parallel(threads):
        sure, tied = _halves(counts.before(i))
        place[i] = sure + T.min(tied, wanted) - skipped
        room[i] = wanted - tied
        pending[i] = marks[0, i] | T.if_then_else(room[i] > 0, marks[1, i], T.uint32(0))
    for i in T.Parallel(threads):
        marked, ties = _ones(pending[i]), marks[1, i]
        for _ in T.serial(marked):
            lowest = pending[i] & (~pending[i] + T.uint32(1))
            is_tie = (ties & lowest) != 0
            taken = T.Or(T.Not(is_tie), room[i] > 0)
            if T.And(taken, T.And(place[i] >= 0, place[i] < _BINS)):
                columns[place[i]] = i * WORD + _ones(lowest - T.uint32(1))
            place[i] += T.cast(taken, "int32")
            room[i] -= T.cast(is_tie, "int32")
            pending[i] = pending[i] ^ lowest


def _halves(word: Expr) -> tuple[Expr, Expr]:
    return T.cast(word & T.uint32(0xFFFF), "int32"), T.cast(word >> 16, "int32")


@T.macro
def _write_picks(
    line: _Line, cutoff: _Cutoff, result: _Result, counts: _Counts, columns: Buffer, tile: RowTile
) -> None:
    threads, chunk = tile.threads, tile.shape[1]
    span = lap_length(threads)
    marks = T.alloc_shared((2, threads), "uint32")
    filled = T.alloc_var("int32", init=0)
    wanted = T.alloc_var("int32", init=cutoff.wanted)

    for lap in T.serial(T.ceildiv(line.length, span)):
        start = line.start + lap * span
        T.clear(marks)
        T.sync_threads()
        for part in T.serial(T.ceildiv(T.min(span, line.length - lap * span), chunk)):
            ranks = _load_ranks(line, start + part * chunk, tile)
            _mark(ranks, cutoff, marks, part * (chunk // WORD), tile.vector)
        T.sync_threads()
        for i in T.Parallel(threads):
            # One prefix sum serves both kinds of mark, in the halves of a word.
            both = T.popcount(marks[0, i]) + (T.popcount(marks[1, i]) << 16)
            counts.within[i // _LINE, i % _LINE] = both
        _add_up(counts)

        sure, tied = _halves(counts.through(threads - 1))
        picked = opaque(sure + T.min(tied, wanted))
        for batch in T.serial(T.ceildiv(picked, _BINS)):
            _list_picks(marks, counts, wanted, batch * _BINS, columns)
            T.sync_threads()
            listed = opaque(T.min(picked - batch * _BINS, _BINS))
            for part in T.serial(T.ceildiv(listed, threads)):
                for i in T.Parallel(threads):
                    place = part * threads + i
                    if place < listed:
                        _put(line, result, filled + place, start + columns[place])
            filled += listed
            T.sync_threads()
        wanted = T.max(wanted - tied, 0)

    for part in T.serial(T.ceildiv(result.k - filled, threads)):
        for i in T.Parallel(threads):
            if filled + part * threads + i < result.k:
                _put(line, result, filled + part * threads + i, None)


def radix_topk(table_dtype: str | None, keeps_scores: bool, tile: RowTile) -> Any:
    """Each row is cut into parts of so many `laps`, and gives the top `k` of each part in turn."""
    rows, places = T.dynamic("rows"), T.dynamic("places")
    Scores = strided("scores", (rows, in_vectors("vectors", tile.vector)), "float32")
    Table = strided("block_table", (rows, None), table_dtype) if table_dtype else optional(1, None)
    Indices = strided("indices", (rows, places), "int32")
    Kept = strided("kept", (rows, places), "float32") if keeps_scores else optional(1, None)
    span = lap_length(tile.threads)

    @T.prim_func
    def program(
        scores: Scores,
        block_table: Table,
        indices: Indices,
        kept: Kept,
        page: T.int32,
        parts: T.int32,
        laps: T.int32,
    ) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        with T.Kernel(rows * parts, threads=tile.threads) as item:
            T.annotate_min_blocks_per_sm(1024 // tile.threads)
            if tile.vector > 1:
                assume_aligned(scores)
            counts = _alloc_counts(tile.threads)
            histogram = T.alloc_shared((_BINS,), "int32")
            row, k = divide(item, parts), divide(places, parts)
            part = opaque(item - row * parts)
            first_lap = opaque(part * laps)
            T.assume(T.And(T.And(row >= 0, row < rows), first_lap >= 0))
            length = opaque(T.min(laps * span, scores.shape[1] - first_lap * span))
            line = _Line(scores, row, first_lap * span, length)
            result = _Result(
                indices,
                kept if keeps_scores else None,
                None if table_dtype is None else block_table,
                page,
                divide(2**31 - 1, page) - 1,
                opaque(part * k),
                k,
            )
            cutoff = _find_cutoff(line, k, counts, histogram, tile)
            _write_picks(line, cutoff, result, counts, histogram, tile)

    return program
