"""Deal a batch of any mix of lengths out as tasks, on the device.

A sequence's rows are its queries times the heads that share a key head. They are cut into tiles,
and a tile's keys into parts. A *task* is one part of one tile, and is run once for each key head.

Cutting keys keeps every processor busy, but each part leaves a partial result to merge. So one
block tries several limits on a part's length, a warp for each, and takes the one that would end
soonest. It then lists the tasks, longest first, so that short ones fill the gaps at the end. Cut
tiles come before all others, and so a task's number is also the place of its partial result.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs.bounds import assert_in_range, blocks_per_sequence
from tileops_portable.attention.programs.mask import Reach
from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.variant import LSE_COLUMNS, TASK_FIELDS
from tileops_portable.language import Buffer, Expr, opaque, quotient, strided, warp_size

COUNT, CUT, DRAWN = range(3)
"""Row 0 of the list: the tasks, those among them that are cut, and a counter for the taking."""
SEQUENCE, TILE, PART, PARTS = range(TASK_FIELDS)
"""Each later row."""

_LINES = 8
"""The warps. Each tries one limit, and later lists one class of lengths."""
# In blocks of keys: starting a task, a whole tile's partial result, and having anything to merge.
_SETUP_COST, _PARTIAL_COST, _MERGE_COST = 1.0, 2.0, 2.0
# Parts come out shorter than their limit, which this leaves room for.
_SLACK = 1.1


def scratch_types(block_m: int, v_width: int) -> tuple[Buffer, Buffer]:
    """`tasks`, and `partials [task, key head, row, column]`."""
    partials = strided("partials", (None, None, block_m, v_width + LSE_COLUMNS), "float32")
    return T.Tensor((T.dynamic("task_rows"), TASK_FIELDS), "int32"), partials


@dataclass(frozen=True)
class Deal:
    sequences: Sequences
    reach: Reach
    block_m: int
    block_n: int
    heads: Expr
    kv_heads: Expr
    tasks: Buffer
    partials: Buffer

    @property
    def group(self) -> Expr:
        return quotient(self.heads, self.kv_heads)


@dataclass(frozen=True)
class _Sizes:
    """Of a sequence in each lane, alike in every line."""

    tiles: Buffer
    blocks: Buffer
    """The most that one of its tiles walks."""
    typical: Buffer
    height: Buffer
    """The share of a tile's rows that it fills."""


@T.macro
def deal_tasks(deal: Deal, workers: Expr, overlap: bool) -> None:
    """For so many tasks at a time. The other blocks check the call's lengths and pages, which
    also brings those into L2."""
    sequences = deal.sequences
    checkers = T.meta_var(T.max(sequences.count, 1) * blocks_per_sequence(sequences))
    with T.Kernel(1 + checkers, threads=_LINES * warp_size()) as block:
        if overlap:
            T.pdl_trigger()
        if block == 0:
            sizes = _Sizes(_lanes("int32"), _lanes("int32"), _lanes("float32"), _lanes("float32"))
            _list_tasks(deal, sizes, _choose_limit(deal, sizes, T.cast(workers, "float32")))
        else:
            assert_in_range(sequences.variant.op, sequences, deal.reach[0], block - 1, checkers)


@T.macro
def _lanes(dtype: str) -> Buffer:
    lanes = warp_size()
    values = T.alloc_fragment((_LINES, lanes), dtype)
    layout = T.meta_var(T.Fragment(values.shape, lambda c, t: (c * lanes + t, 0)))
    T.annotate_layout({values: layout})
    T.clear(values)
    return values


@T.macro
def _over_lanes(values: Buffer, kind: str = "sum") -> Buffer:
    result = T.alloc_fragment((_LINES,), values.dtype)
    T.reduce(values, result, kind, 1, True)
    return result


def _each() -> Buffer:
    return T.Parallel(_LINES, warp_size())


def _turns(deal: Deal) -> Expr:
    """A packed batch has two more sequences, for the rows outside all others."""
    return T.ceildiv(deal.sequences.count + 2 * deal.sequences.variant.varlen, warp_size())


def _sequence(deal: Deal, turn: Expr, lane: Expr) -> Expr:
    return turn * warp_size() + lane - int(deal.sequences.variant.varlen)


@T.macro
def _measure(deal: Deal, turn: Expr, sizes: _Sizes) -> None:
    sequences, (behind, ahead) = deal.sequences, deal.reach
    group, end = opaque(deal.group), T.meta_var(sequences.count + int(sequences.variant.varlen))
    for c, t in _each():
        sequence = _sequence(deal, turn, t)
        owned, live, keys = sequences.counts(sequence)
        rows = T.if_then_else(sequence < end, T.max(owned, 0), 0) * group
        sizes.tiles[c, t] = quotient(rows + deal.block_m - 1, deal.block_m)
        sizes.height[c, t] = T.cast(T.min(rows, deal.block_m), "float32") / deal.block_m
        at_once = T.min(live, quotient(deal.block_m, group) + 1)
        seen = T.if_then_else(live > 0, T.min(keys, behind + T.min(ahead, live) + at_once), 0)
        sizes.blocks[c, t] = quotient(T.max(seen, 1) + deal.block_n - 1, deal.block_n)
        # Under a causal mask, the earlier tiles see fewer keys.
        fewer = T.max(seen - keys + (live - at_once) // 2 - ahead, 0)
        sizes.typical[c, t] = T.max(sizes.blocks[c, t] - fewer // deal.block_n, 1)


def _parts(blocks: Expr, limit: Expr) -> Expr:
    return quotient(blocks + limit - 1, limit)


@T.macro
def _choose_limit(deal: Deal, sizes: _Sizes, workers: Expr) -> Expr:
    """The most blocks of keys in a part."""
    work, most = _lanes("float32"), _lanes("int32")
    for turn in T.serial(_turns(deal)):
        _measure(deal, turn, sizes)
        for c, t in _each():
            work[c, t] += sizes.tiles[c, t] * sizes.typical[c, t]
            most[c, t] = T.max(
                most[c, t], T.if_then_else(sizes.tiles[c, t] > 0, sizes.blocks[c, t], 1)
            )
    total, limit = _over_lanes(work), _over_lanes(most, "max")
    for c in T.Parallel(_LINES):
        # Line `c` aims at `c` tasks for each worker, and line 0 cuts nothing.
        share = T.ceil(total[c] * deal.kv_heads * _SLACK / (workers * T.max(c, 1)))
        wanted = T.cast(T.min(T.max(share, 1), limit[c]), "int32")
        limit[c] = T.max(T.if_then_else(c > 0, wanted, limit[c]), 1)

    duration = _estimate(deal, sizes, limit, workers)
    durations = T.alloc_shared((_LINES,), "float32")
    limits = T.alloc_shared((_LINES,), "int32")
    T.copy(duration, durations)
    T.copy(limit, limits)
    T.sync_threads()
    best = T.alloc_local((1,), "int32")
    best[0] = 0
    for c in T.serial(1, _LINES):
        best[0] = T.if_then_else(durations[c] < durations[best[0]], c, best[0])
    return opaque(limits[best[0]])


@T.macro
def _estimate(deal: Deal, sizes: _Sizes, limit: Buffer, workers: Expr) -> Buffer:
    """How long each line's limit would take, in blocks of keys."""
    work, longest, cut = _lanes("float32"), _lanes("float32"), _lanes("float32")
    long_work, long_tasks = _lanes("float32"), _lanes("float32")
    for turn in T.serial(_turns(deal)):
        _measure(deal, turn, sizes)
        for c, t in _each():
            parts = _parts(sizes.blocks[c, t], limit[c])
            blocks = _parts(sizes.blocks[c, t], parts)
            tasks = T.cast(sizes.tiles[c, t], "float32") * parts
            extra = _SETUP_COST + T.if_then_else(parts > 1, _PARTIAL_COST * sizes.height[c, t], 0)
            cost = tasks * (sizes.typical[c, t] / parts + extra)
            work[c, t] += cost
            longest[c, t] = T.max(longest[c, t], T.if_then_else(tasks > 0, blocks + extra, 0))
            cut[c, t] += T.if_then_else(parts > 1, tasks, 0)
            long_work[c, t] += T.if_then_else(2 * blocks > limit[c], cost, 0)
            long_tasks[c, t] += T.if_then_else(2 * blocks > limit[c], tasks, 0)
    total, duration, partials = _over_lanes(work), _over_lanes(longest, "max"), _over_lanes(cut)
    long_total, count = _over_lanes(long_work), _over_lanes(long_tasks)
    for c in T.Parallel(_LINES):
        # Long tasks run in whole waves.
        waves = T.ceil(count[c] * deal.kv_heads / workers) * long_total[c] / T.max(count[c], 1)
        busy = T.max(T.max(total[c] * deal.kv_heads / workers, waves), duration[c])
        merged = busy + T.if_then_else(partials[c] > 0, _MERGE_COST, 0)
        fits = partials[c] <= deal.partials.shape[0]
        duration[c] = T.if_then_else(fits, merged, T.infinity("float32"))
    return duration


@T.macro
def _count_tasks(deal: Deal, sizes: _Sizes, limit: Expr, counts: Buffer) -> None:
    """Of each lane's sequence, in the line of its class: cut, and then from long to short."""
    for c, t in _each():
        blocks = sizes.blocks[c, t]
        line = T.if_then_else(blocks > limit, 0, _LINES - _parts(blocks * (_LINES - 1), limit))
        # Only lengths that are out of range make more tasks than the list holds.
        tasks = T.min(sizes.tiles[c, t] * _parts(blocks, limit), deal.tasks.shape[0])
        counts[c, t] = T.if_then_else(line == c, tasks, 0)


@T.macro
def _list_tasks(deal: Deal, sizes: _Sizes, limit: Expr) -> None:
    counts, sums = _lanes("int32"), _lanes("int32")
    totals = T.alloc_shared((_LINES,), "int32")
    ends = T.alloc_shared((_LINES, warp_size()), "int32")
    for turn in T.serial(_turns(deal)):
        _measure(deal, turn, sizes)
        _count_tasks(deal, sizes, limit, counts)
        for c, t in _each():
            sums[c, t] += counts[c, t]
    T.copy(_over_lanes(sums), totals)
    T.sync_threads()
    room = deal.tasks.shape[0] - 1
    for c, t in _each():
        sums[c, t] = sum(T.if_then_else(line < c, totals[line], 0) for line in range(_LINES))
        if T.And(c == _LINES - 1, t == 0):
            deal.tasks[0, COUNT] = T.max(T.min(sums[c, t] + totals[c], room), 0)
            deal.tasks[0, CUT] = totals[0]
            deal.tasks[0, DRAWN] = 0

    for turn in T.serial(_turns(deal)):
        _measure(deal, turn, sizes)
        _count_tasks(deal, sizes, limit, counts)
        T.sync_threads()
        T.copy(counts, ends)
        T.sync_threads()
        T.cumsum(ends, dim=1)
        T.sync_threads()
        for c, t in _each():
            parts = _parts(sizes.blocks[c, t], limit)
            first = 1 + sums[c, t] + ends[c, t] - counts[c, t]
            for n in T.serial(counts[c, t]):
                # Under a causal mask the last tile is the longest.
                deal.tasks[first + n, SEQUENCE] = _sequence(deal, turn, t)
                deal.tasks[first + n, TILE] = sizes.tiles[c, t] - 1 - quotient(n, parts)
                deal.tasks[first + n, PART] = n - quotient(n, parts) * parts
                deal.tasks[first + n, PARTS] = parts
            sums[c, t] += ends[c, warp_size() - 1]
