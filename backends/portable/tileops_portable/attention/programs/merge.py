"""Combine the partial outputs of the sequences that `shares.py` has cut, in a fixed order.

The data is small and in L2, so latency is the bound: each thread has several loads in flight, and
groups of threads meet only at the end.
"""

import math
from functools import reduce

import tilelang.language as T

from tileops_portable.attention.programs.bounds import assert_in_range
from tileops_portable.attention.programs.shares import Split, partial_lse, partial_slot
from tileops_portable.attention.programs.softmax import conclude
from tileops_portable.attention.programs.transfers import Corner
from tileops_portable.attention.variant import LSE_COLUMNS
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque

# Blocks that a large GPU holds at once. Most sequences need no merge, and each further wave of
# blocks would take a microsecond to find that out.
_WAVE = 384
_WAVE_OF_SMALL = 1056
# Rows wider than this take long to read, so a block should not have many more groups than shares.
_NARROW = 256


@T.macro
def merge_shares(op: str, split: Split, overlap: bool) -> None:
    """With `overlap`, this launch starts early, and waits on the device for the one before. That
    is idle time, in which it checks the call's lengths and pages."""
    wide = T.meta_var(_width(split) > _NARROW)
    count = T.meta_var(split.sequences.count)
    if split.workers > (32 if wide else 4) * count:
        _merge(op, split, 1, 16, 4, overlap)
    elif split.workers > 4 * count if wide else False:
        _merge(op, split, 1, 4, 4, overlap, _WAVE_OF_SMALL)
    else:
        _merge(op, split, 8, 1, 2, overlap)


@T.macro
def _merge(
    op: str, split: Split, rows: int, ways: int, in_flight: int, overlap: bool, wave: int = _WAVE
) -> None:
    """A block takes `rows` heads of one query at a time, and `ways` groups of threads take each
    one's shares in turn."""
    batches, queries, heads, _ = split.out.shape
    head_tiles = T.meta_var(T.ceildiv(heads, rows))
    per_sequence = T.meta_var(T.min(queries * head_tiles, T.ceildiv(wave, batches)))
    threads = rows * ways * _lanes(split)
    with T.Kernel(batches * per_sequence, threads=threads) as item:
        if overlap:
            T.pdl_trigger()
        assume_aligned(split.partials, split.out)
        stride = opaque(per_sequence)
        assert_in_range(op, split.sequences, split.reach[0], item, batches * stride)
        batch = divide(item, stride)
        first_tile = opaque(item - batch * stride)
        live_queries = split.sequences.span(batch).queries.end
        turns = divide(queries * head_tiles - first_tile + stride - 1, stride)
        if overlap:
            T.pdl_sync()
        first, last = opaque(split.directory[batch, 0]), opaque(split.directory[batch, 1])
        if first < last:
            for turn in T.serial(turns):
                tile = opaque(first_tile + turn * stride)
                query = divide(tile, head_tiles)
                corner = (batch, query, opaque(tile - query * head_tiles) * rows)
                merged = _add_shares(split, (first, last), corner, (rows, ways, in_flight))
                write = _write_heads if ways == 1 else _write_one_head
                write(split, merged, corner, query < live_queries)


def _width(split: Split) -> int:
    return int(split.partials.shape[3]) - LSE_COLUMNS


def _lanes(split: Split) -> int:
    """The threads in a group."""
    return math.gcd(_width(split) // 4, 32)


@T.macro
def _add_shares(
    split: Split, workers: tuple[Expr, Expr], corner: Corner, shape: tuple[int, int, int]
) -> tuple[Buffer, ...]:
    """Each group's sums, their peak lse and their total weight."""
    (first, last), (_, query, head), (rows, ways, in_flight) = workers, corner, shape
    groups, width = rows * ways, _width(split)
    values = T.alloc_fragment((in_flight, groups, width), "float32")
    lses = T.alloc_fragment((in_flight, groups), "float32")
    sums = T.alloc_fragment((groups, width), "float32")
    peaks = T.alloc_fragment((groups,), "float32")
    totals = T.alloc_fragment((groups,), "float32")
    weights = T.alloc_fragment((groups,), "float32")
    slots = T.alloc_fragment((groups,), "int32")
    T.annotate_layout({sums: merged_layout(groups, width, _lanes(split))})

    T.clear(sums)
    T.clear(totals)
    T.fill(peaks, T.min_value("float32"))
    for step in T.serial(divide(last - first, ways * in_flight) + 1):
        for u in T.unroll(in_flight):
            for g in T.Parallel(groups):
                worker = first + (step * in_flight + u) * ways + g % ways
                slots[g] = partial_slot(T.min(worker, last), worker == first)
                stored = partial_lse(split.partials, (slots[g], query, head + g // ways))
                lses[u, g] = T.if_then_else(worker <= last, stored, -T.infinity("float32"))
            for g, d in T.Parallel(groups, width):
                values[u, g, d] = split.partials[slots[g], query, head + g // ways, d]
        for u in T.unroll(in_flight):
            for g in T.Parallel(groups):
                higher = T.max(peaks[g], lses[u, g])
                weights[g] = T.exp2(peaks[g] - higher)
                lses[u, g] = T.exp2(lses[u, g] - higher)
                totals[g] = totals[g] * weights[g] + lses[u, g]
                peaks[g] = higher
            for g, d in T.Parallel(groups, width):
                sums[g, d] = sums[g, d] * weights[g] + values[u, g, d] * lses[u, g]
    return sums, peaks, totals


def merged_layout(groups: int, width: int, lanes: int) -> Buffer:
    return T.Fragment(
        (groups, width),
        forward_thread_fn=lambda g, d: g * lanes + d // 4 % lanes,
        forward_index_fn=lambda g, d: d // (4 * lanes) * 4 + d % 4,
    )


@T.macro
def _write_heads(split: Split, merged: tuple[Buffer, ...], corner: Corner, live: Expr) -> None:
    """Each group has merged a head of its own."""
    (sums, peaks, totals), (batch, query, head) = merged, corner
    for g in T.Parallel(sums.shape[0]):
        factor, row_lse = conclude(peaks[g], totals[g], live, split.sink(head + g))
        totals[g] = factor
        peaks[g] = row_lse
    for g, d in T.Parallel(*sums.shape):
        sums[g, d] = T.if_then_else(live, sums[g, d] * totals[g], T.float32(0))
    for g, d in T.Parallel(*sums.shape):
        split.out[batch, query, head + g, d] = sums[g, d]
    for g in T.Parallel(sums.shape[0]):
        split.lse[batch, head + g, query] = peaks[g]


@T.macro
def _write_one_head(split: Split, merged: tuple[Buffer, ...], corner: Corner, live: Expr) -> None:
    """The groups have each merged some of its shares, and meet in shared memory."""
    (sums, peaks, totals), (batch, query, head) = merged, corner
    groups, width = map(int, sums.shape)
    gathered = T.alloc_shared((groups, width + LSE_COLUMNS), "float32")
    T.sync_threads()
    T.copy(sums, gathered[:, 0:width])
    for g in T.Parallel(groups):
        gathered[g, width] = peaks[g]
        gathered[g, width + 1] = totals[g]
    T.sync_threads()
    for d in T.Parallel(width):
        peak = reduce(T.max, [gathered[g, width] for g in range(groups)])
        weights = [T.exp2(gathered[g, width] - peak) for g in range(groups)]
        total = sum(gathered[g, width + 1] * weights[g] for g in range(groups))
        value = sum(gathered[g, d] * weights[g] for g in range(groups))
        factor, row_lse = conclude(peak, total, live, split.sink(head))
        split.out[batch, query, head, d] = T.if_then_else(live, value * factor, T.float32(0))
        if d == 0:
            split.lse[batch, head, query] = row_lse
