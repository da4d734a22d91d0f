"""Deal a batch of any mix of lengths out as tasks, on the device.

A sequence's rows are its queries times the heads that share a key head. They are cut into tiles,
and a tile's keys into parts. A *task* is one part of one tile, and is run once for each key head.

Cutting keys keeps every processor busy, but each part leaves a partial result to merge. So one
block, with a thread for each sequence, tries several lengths of a part and takes the one that would
end soonest. It then lists the tasks, longest first, so that short ones fill the gaps at the end.
Cut tiles come before all others, and so a task's number is also the place of its partial result.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs.bounds import assert_in_range, blocks_per_sequence
from tileops_portable.attention.programs.mask import Reach
from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.variant import LSE_COLUMNS, TASK_FIELDS
from tileops_portable.language import Buffer, Expr, opaque, quotient, strided, warp_size
from tileops_portable.threads import by_block, by_warp, each_thread, in_each_thread, over_warps

COUNT, CUT, DRAWN = range(3)
"""Row 0 of the list: the tasks, those among them that are cut, and a counter for the taking.
Each later row is a task: its sequence, its tile, its part, and how many parts the tile has."""

_THREADS, _TRIALS, _CLASSES = 256, 8, 16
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
    """Of each thread's sequence."""

    tiles: Buffer
    blocks: Buffer
    """The most that one of its tiles walks."""
    typical: Buffer
    height: Buffer
    """The rows in a tile."""


@dataclass(frozen=True)
class _Costs:
    """Of each trial, in blocks of keys or in tasks. Long tasks run in whole waves."""

    work: Buffer
    cut_tasks: Buffer
    long_work: Buffer
    long_tasks: Buffer
    longest: Buffer


@T.macro
def deal_tasks(deal: Deal, workers: Expr, overlap: bool) -> None:
    """For so many tasks at a time. The other blocks check the call's lengths and pages, which
    also brings those into L2."""
    sequences = deal.sequences
    checkers = T.meta_var(T.max(sequences.count, 1) * blocks_per_sequence(sequences))
    with T.Kernel(1 + checkers, threads=_THREADS) as block:
        if overlap:
            T.pdl_trigger()
        if block == 0:
            sizes = _Sizes(*[in_each_thread(1, 0, "int32") for _ in range(4)])
            waves_per_task = T.cast(deal.kv_heads, "float32") / T.cast(workers, "float32")
            _list_tasks(deal, sizes, _choose_fineness(deal, sizes, waves_per_task))
        else:
            assert_in_range(sequences.variant.op, sequences, deal.reach[0], block - 1, checkers)


def _turns(deal: Deal) -> Expr:
    """A packed batch has two more sequences, for the rows outside all others."""
    return T.ceildiv(deal.sequences.count + 2 * deal.sequences.variant.varlen, _THREADS)


def _sequence(deal: Deal, turn: Expr, warp: Expr, lane: Expr) -> Expr:
    return turn * _THREADS + warp * warp_size() + lane - int(deal.sequences.variant.varlen)


@T.macro
def _measure(deal: Deal, turn: Expr, sizes: _Sizes) -> None:
    sequences, (behind, ahead) = deal.sequences, deal.reach
    group, end = opaque(deal.group), T.meta_var(sequences.count + int(sequences.variant.varlen))
    for w, t in each_thread():
        sequence = _sequence(deal, turn, w, t)
        owned, live, keys = sequences.counts(sequence)
        rows = T.if_then_else(sequence < end, T.max(owned, 0), 0) * group
        sizes.tiles[0, w, t] = quotient(rows + deal.block_m - 1, deal.block_m)
        sizes.height[0, w, t] = T.min(rows, deal.block_m)
        at_once = T.min(live, quotient(deal.block_m, group) + 1)
        seen = T.if_then_else(live > 0, T.min(keys, behind + T.min(ahead, live) + at_once), 0)
        sizes.blocks[0, w, t] = quotient(T.max(seen, 1) + deal.block_n - 1, deal.block_n)
        # Under a causal mask, the earlier tiles see fewer keys.
        fewer = T.max(seen - keys + (live - at_once) // 2 - ahead, 0)
        sizes.typical[0, w, t] = T.max(sizes.blocks[0, w, t] - fewer // deal.block_n, 1)


@T.macro
def _measure_again(deal: Deal, turn: Expr, sizes: _Sizes) -> None:
    if _turns(deal) > 1:
        _measure(deal, turn, sizes)


def _parts(blocks: Expr, fineness: Expr) -> Expr:
    """A fineness is the parts for each block of keys, from 0 to 1. Floats spare a slow division."""
    return T.max(T.ceil(T.cast(blocks, "float32") * fineness), 1)


@T.macro
def _choose_fineness(deal: Deal, sizes: _Sizes, waves_per_task: Expr) -> Expr:
    work = in_each_thread(1, 0)
    for turn in T.serial(_turns(deal)):
        _measure(deal, turn, sizes)
        for w, t in each_thread():
            work[0, w, t] += T.cast(sizes.tiles[0, w, t], "float32") * sizes.typical[0, w, t]
    total = by_block(work, "sum")
    # Trial `c` aims at `c` tasks for each worker, and trial 0 cuts nothing.
    step = 1 / T.max(total[0] * waves_per_task * _SLACK, 1)

    costs = _Costs(*[in_each_thread(_TRIALS, 0) for _ in range(5)])
    for turn in T.serial(_turns(deal)):
        _measure_again(deal, turn, sizes)
        _add_costs(deal, sizes, step, costs)
    durations = _estimate(deal, costs, waves_per_task)
    best = T.alloc_local((1,), "int32")
    best[0] = 0
    for c in T.unroll(1, _TRIALS):
        best[0] = T.if_then_else(durations[c] < durations[best[0]], c, best[0])
    fineness = T.min(step * best[0], 1)
    return fineness


@T.macro
def _add_costs(deal: Deal, sizes: _Sizes, step: Expr, costs: _Costs) -> None:
    for w, t in each_thread():
        for c in T.unroll(_TRIALS):
            fineness = T.min(step * c, 1)
            parts = _parts(sizes.blocks[0, w, t], fineness)
            blocks = T.ceil(sizes.blocks[0, w, t] / parts)
            tasks = sizes.tiles[0, w, t] * parts
            partial = sizes.height[0, w, t] * T.float32(_PARTIAL_COST / deal.block_m)
            extra = _SETUP_COST + T.if_then_else(parts > 1, partial, 0)
            cost = sizes.tiles[0, w, t] * (sizes.typical[0, w, t] + extra * parts)
            is_long = 2 * blocks * T.max(fineness, step) > 1
            costs.work[c, w, t] += cost
            costs.cut_tasks[c, w, t] += T.if_then_else(parts > 1, tasks, 0)
            costs.long_work[c, w, t] += T.if_then_else(is_long, cost, 0)
            costs.long_tasks[c, w, t] += T.if_then_else(is_long, tasks, 0)
            length = T.if_then_else(tasks > 0, blocks + extra, 0)
            costs.longest[c, w, t] = T.max(costs.longest[c, w, t], length)


@T.macro
def _estimate(deal: Deal, costs: _Costs, waves_per_task: Expr) -> Buffer:
    summed = (costs.work, costs.cut_tasks, costs.long_work, costs.long_tasks)
    sums, longest = [by_warp(each, "sum") for each in summed], by_warp(costs.longest, "max")
    durations = T.alloc_shared((_TRIALS,), "float32")
    for c in T.Parallel(_TRIALS):
        work, cut, long_work, long_tasks = [over_warps(each, c, "sum") for each in sums]
        waves = T.ceil(long_tasks * waves_per_task - 1e-3) * long_work / T.max(long_tasks, 1)
        busy = T.max(T.max(work * waves_per_task, waves), over_warps(longest, c, "max"))
        merged = busy + T.if_then_else(cut > 0, _MERGE_COST, 0)
        durations[c] = T.if_then_else(cut <= deal.partials.shape[0], merged, T.infinity("float32"))
    T.sync_threads()
    return durations


@T.macro
def _list_tasks(deal: Deal, sizes: _Sizes, fineness: Expr) -> None:
    """Count the tasks of each class, and then hand out its rows. Their order is that of the
    atomics, and no result depends on it."""
    cursors = T.alloc_shared((_CLASSES,), "int32")
    classes, parts, rows = [in_each_thread(1, 0, "int32") for _ in range(3)]
    room = deal.tasks.shape[0] - 1
    T.clear(cursors)
    for listing in T.serial(2):
        T.sync_threads()
        for turn in T.serial(_turns(deal)):
            _measure_again(deal, turn, sizes)
            for w, t in each_thread():
                parts[0, w, t] = T.cast(_parts(sizes.blocks[0, w, t], fineness), "int32")
                # The cut ones come first, and then a class for each doubling of the length.
                by_length = T.max(_CLASSES - 1 - _log2(sizes.blocks[0, w, t]), 1)
                classes[0, w, t] = T.Select(parts[0, w, t] > 1, 0, by_length)
                # Only lengths that are out of range make more tasks than the list holds.
                count = T.min(sizes.tiles[0, w, t], room) * parts[0, w, t]
                if count > 0:
                    before = T.atomic_add(cursors[classes[0, w, t]], count, return_prev=True)
                    rows[0, w, t] = 1 + before
            if listing == 1:
                for w, t in each_thread():
                    tiles, sequence = T.min(sizes.tiles[0, w, t], room), _sequence(deal, turn, w, t)
                    _write_tasks(deal.tasks, rows[0, w, t], sequence, tiles, parts[0, w, t])
        if listing == 0:
            _start_classes(deal.tasks, cursors)


@T.macro
def _start_classes(tasks: Buffer, cursors: Buffer) -> None:
    """Turn each class's count into its first place, and write the list's first row."""
    starts = T.alloc_local((_CLASSES + 1,), "int32")
    T.sync_threads()
    starts[0] = 0
    for n in T.unroll(_CLASSES):
        starts[n + 1] = starts[n] + cursors[n]
    T.sync_threads()
    for n in T.unroll(_CLASSES):
        cursors[n] = starts[n]
    tasks[0, COUNT] = T.max(T.min(starts[_CLASSES], tasks.shape[0] - 1), 0)
    tasks[0, CUT] = starts[1]
    tasks[0, DRAWN] = 0


@T.macro
def _write_tasks(tasks: Buffer, first: Expr, sequence: Expr, tiles: Expr, parts: Expr) -> None:
    entry = T.alloc_local((TASK_FIELDS,), "int32")
    for n in T.serial(tiles * parts):
        tile = quotient(n, parts)
        entry[0] = sequence
        entry[1] = tiles - 1 - tile  # Under a causal mask the last is the longest.
        entry[2] = n - tile * parts
        entry[3] = parts
        for field in T.vectorized(TASK_FIELDS):
            tasks[first + n, field] = entry[field]


def _log2(count: Expr) -> Expr:
    """Rounded down: its float's exponent."""
    return (T.reinterpret(T.cast(count, "float32"), "int32") >> 23) - 127
