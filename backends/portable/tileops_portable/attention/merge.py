"""Combine the partial outputs of the sequences that `shares.py` has cut, in a fixed order.

The data is small and in L2, so latency is the bound: each thread has several loads in flight, and
the block meets once.
"""

import math
from functools import reduce

import tilelang.language as T

from tileops_portable.attention.shares import LSE_COLUMNS, Split, partial_slot
from tileops_portable.attention.softmax import conclude
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque

_IN_FLIGHT = 4


@T.macro
def merge_shares(split: Split, overlap: bool) -> None:
    """With `overlap`, this launch starts early, and waits on the device for the one before."""
    if split.workers > 4 * split.sequences.count:
        _merge(split, 1, 16, overlap)
    else:
        _merge(split, 8, 1, overlap)


@T.macro
def _merge(split: Split, rows: int, ways: int, overlap: bool) -> None:
    """A block takes `rows` heads of one query, and `ways` groups of threads take each one's
    shares in turn."""
    batches, queries, heads, _ = split.out.shape
    width = T.meta_var(int(split.partials.shape[3]) - LSE_COLUMNS)
    groups, lanes = rows * ways, math.gcd(width // 4, 32)
    with T.Kernel(batches * queries * T.ceildiv(heads, rows), threads=groups * lanes) as item:
        assume_aligned(split.partials, split.out)
        values = T.alloc_fragment((_IN_FLIGHT, groups, width), "float32")
        lses = T.alloc_fragment((_IN_FLIGHT, groups), "float32")
        sums = T.alloc_fragment((groups, width), "float32")
        peaks = T.alloc_fragment((groups,), "float32")
        totals = T.alloc_fragment((groups,), "float32")
        weights = T.alloc_fragment((groups,), "float32")
        slots = T.alloc_fragment((groups,), "int32")
        T.annotate_layout({sums: _layout(groups, width, lanes)})
        gathered = T.alloc_shared((groups, width + LSE_COLUMNS), "float32")

        token = divide(item, T.ceildiv(heads, rows))
        batch = divide(token, queries)
        query = opaque(token - batch * queries)
        head = opaque(item - token * T.ceildiv(heads, rows)) * rows
        live = query < split.sequences.span(batch).queries.end
        if overlap:
            T.pdl_sync()
        first, last = opaque(split.directory[batch, 0]), opaque(split.directory[batch, 1])
        if first < last:
            T.clear(sums)
            T.clear(totals)
            T.fill(peaks, T.min_value("float32"))
            for step in T.serial(divide(last - first, ways * _IN_FLIGHT) + 1):
                for u in T.unroll(_IN_FLIGHT):
                    for g in T.Parallel(groups):
                        worker = first + (step * _IN_FLIGHT + u) * ways + g % ways
                        slots[g] = partial_slot(T.min(worker, last), worker == first)
                        stored = split.partials[slots[g], query, head + g // ways, width]
                        lses[u, g] = T.if_then_else(worker <= last, stored, -T.infinity("float32"))
                    for g, d in T.Parallel(groups, width):
                        values[u, g, d] = split.partials[slots[g], query, head + g // ways, d]
                for u in T.unroll(_IN_FLIGHT):
                    for g in T.Parallel(groups):
                        higher = T.max(peaks[g], lses[u, g])
                        weights[g] = T.exp2(peaks[g] - higher)
                        lses[u, g] = T.exp2(lses[u, g] - higher)
                        totals[g] = totals[g] * weights[g] + lses[u, g]
                        peaks[g] = higher
                    for g, d in T.Parallel(groups, width):
                        sums[g, d] = sums[g, d] * weights[g] + values[u, g, d] * lses[u, g]
            T.copy(sums, gathered[:, 0:width])
            for g in T.Parallel(groups):
                gathered[g, width] = peaks[g]
                gathered[g, width + 1] = totals[g]
            T.sync_threads()
            _write_rows(split, gathered, ways, (batch, query, head), live)


def _layout(groups: int, width: int, lanes: int) -> Buffer:
    return T.Fragment(
        (groups, width),
        forward_thread_fn=lambda g, d: g * lanes + d // 4 % lanes,
        forward_index_fn=lambda g, d: d // (4 * lanes) * 4 + d % 4,
    )


@T.macro
def _write_rows(
    split: Split, gathered: Buffer, ways: int, corner: tuple[Expr, ...], live: Expr
) -> None:
    batch, query, head = corner
    rows, width = gathered.shape[0] // ways, gathered.shape[1] - LSE_COLUMNS
    for r, d in T.Parallel(rows, width):
        peak = reduce(T.max, [gathered[r * ways + way, width] for way in range(ways)])
        weights = [T.exp2(gathered[r * ways + way, width] - peak) for way in range(ways)]
        total = sum(gathered[r * ways + way, width + 1] * weights[way] for way in range(ways))
        value = sum(gathered[r * ways + way, d] * weights[way] for way in range(ways))
        sink = None if split.sequences.variant.sinks is None else split.sinks[head + r]
        factor, row_lse = conclude(peak, total, live, sink)
        split.out[batch, query, head + r, d] = T.if_then_else(live, value * factor, T.float32(0))
        if d == 0:
            split.lse[batch, head + r, query] = row_lse
