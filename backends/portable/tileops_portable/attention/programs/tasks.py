"""One task of those that `dealing.py` lists: where its rows and keys lie, and its results.

A tile that was not cut is finished by its task. The parts of another each leave their unnormalised
rows, and a last launch takes the softmax's remaining steps over those, in a fixed order.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tilelang.language as T

from tileops_portable.attention.programs import softmax as online
from tileops_portable.attention.programs.dealing import CUT, Deal
from tileops_portable.attention.programs.mask import QueryTile, query_tile
from tileops_portable.attention.programs.merge import merged_layout
from tileops_portable.attention.programs.scoring import Scoring, broadcast, finish_scores
from tileops_portable.attention.programs.sequences import Span
from tileops_portable.attention.programs.softmax import Softmax
from tileops_portable.attention.variant import LSE_COLUMNS, TASK_FIELDS, AttentionVariant
from tileops_portable.language import Buffer, Expr, assume_aligned, divide, opaque, quotient

_PEAK, _TOTAL, _EXPONENT = range(3)
"""The columns after a partial row's output."""
_MERGED_ROWS, _IN_FLIGHT = 8, 8


@dataclass(frozen=True)
class Task:
    SIZE = QueryTile.SIZE + 9

    tile: QueryTile
    index: Expr
    sequence: Expr
    batch: Expr
    kv_head: Expr
    group: Expr
    """The heads that share a key head. They lie together, so that a key is read once for all."""
    first_query: Expr
    phase: Expr
    """How many of that query's heads belong to the tile before."""
    part: Expr
    parts: Expr

    def values(self) -> tuple[Expr, ...]:
        tile, *rest = vars(self).values()
        return *tile.values(), *rest

    @classmethod
    def of(cls, values: Sequence[Expr]) -> "Task":
        return cls(QueryTile(*values[: QueryTile.SIZE]), *values[QueryTile.SIZE :])

    def query(self, i: Expr) -> Expr:
        """Row `i`'s, counted from the first."""
        return quotient(self.phase + i, self.group)

    def head(self, i: Expr, query: Expr) -> Expr:
        return (self.kv_head - query) * self.group + self.phase + i

    @property
    def rows(self) -> Expr:
        """Those that it writes. There may be more than the tile holds."""
        return self.tile.owned_rows * self.group - self.phase


@dataclass(frozen=True)
class Results:
    variant: AttentionVariant
    sinks: Buffer
    out: Buffer
    lse: Buffer
    partials: Buffer

    def conclude(
        self, peak: Expr, exponent: Expr, total: Expr, live: Expr, head: Expr
    ) -> tuple[Expr, Expr]:
        return online.conclude_row(self.variant, self.sinks, head, (peak, exponent), total, live)


def find_task(deal: Deal, index: Expr, kv_head: Expr) -> tuple[Span, Task]:
    sequence, number, part, parts = (opaque(deal.tasks[1 + index, n]) for n in range(TASK_FIELDS))
    span, group = deal.sequences.span(sequence), opaque(deal.group)
    skipped = divide(number * deal.block_m, group)
    phase = opaque(number * deal.block_m - skipped * group)
    first_query = opaque(span.queries.first + skipped)
    queries = divide(phase + deal.block_m + group - 1, group)
    piece, block_n = deal.sequences.variant.piece, deal.block_n
    tile = query_tile(span, deal.reach, first_query, queries, block_n, piece)

    each = divide(tile.blocks + parts - 1, parts)
    first_key = opaque(tile.first_key + part * each * block_n)
    blocks = opaque(T.min(each, tile.blocks - part * each))
    # A part with no keys walks one block, all of it hidden.
    key_end = opaque(T.if_then_else(blocks > 0, tile.key_end, T.min(first_key, tile.key_end)))
    tile = replace(tile, first_key=first_key, key_end=key_end, blocks=opaque(T.max(blocks, 1)))
    place = (sequence, span.batch, kv_head, group, first_query, phase)
    return span, Task(tile, index, *place, part, parts)


@T.macro
def find_queries(task: Task, queries: Buffer) -> None:
    for i in T.Parallel(queries.shape[0]):
        queries[i] = task.query(i)


def bias_of(task: Task, bias: Buffer, queries: Buffer, key: Expr) -> Callable[[Expr, Expr], Expr]:
    """Of each row and column of the block at `key`."""
    return lambda i, j: broadcast(
        bias, task.batch, task.head(i, queries[i]), task.first_query + queries[i], key + j
    )


@T.macro
def softmax_step(
    task: Task,
    scoring: Scoring,
    bias: Buffer,
    softmax: Softmax,
    queries: Buffer,
    scores: Buffer,
    key: Expr,
) -> None:
    finish_scores(scoring, scores, bias_of(task, bias, queries, key))
    online.add_block(softmax, task.tile, scores, key, scoring.exponent, queries)


@T.macro
def finish_rows(
    results: Results, task: Task, scoring: Scoring, softmax: Softmax, queries: Buffer
) -> None:
    """Write the lse or its makings; `rescale` becomes the output's last factor."""
    rows, tile = softmax.peak.shape[0], task.tile
    total = T.alloc_fragment((rows,), "float32")
    T.reduce_sum(softmax.lane_totals, total, dim=1)
    if task.parts == 1:
        for i in T.Parallel(rows):
            head, live = task.head(i, queries[i]), queries[i] < tile.live_rows
            factor, lse = results.conclude(softmax.peak[i], scoring.exponent, total[i], live, head)
            softmax.rescale[i] = factor * scoring.v_scale
            total[i] = lse
        for i in T.Parallel(rows):
            if queries[i] < tile.owned_rows:
                query = task.first_query + queries[i]
                results.lse[task.batch, task.head(i, queries[i]), query] = total[i]
    else:
        width = results.partials.shape[3] - LSE_COLUMNS
        T.fill(softmax.rescale, scoring.v_scale)
        for i in T.Parallel(rows):
            if queries[i] < tile.owned_rows:
                results.partials[task.index, task.kv_head, i, width + _PEAK] = softmax.peak[i]
                results.partials[task.index, task.kv_head, i, width + _TOTAL] = total[i]
                results.partials[task.index, task.kv_head, i, width + _EXPONENT] = scoring.exponent


@T.macro
def store_rows(
    results: Results, task: Task, softmax: Softmax, queries: Buffer, output: Buffer
) -> None:
    online.rescale_output(softmax, output)
    online.clear_padding(results.variant, task.tile, output, queries)
    if task.parts == 1:
        for i, d in T.Parallel(*output.shape):
            if queries[i] < task.tile.owned_rows:
                query = task.first_query + queries[i]
                results.out[task.batch, query, task.head(i, queries[i]), d] = output[i, d]
    else:
        for i, d in T.Parallel(*output.shape):
            if queries[i] < task.tile.owned_rows:
                results.partials[task.index, task.kv_head, i, d] = output[i, d]


@T.macro
def merge_parts(deal: Deal, results: Results, overlap: bool) -> None:
    """A block for each cut task and key head. A tile's blocks take its rows in turn. With `overlap`
    it starts early, and the launch before must not let it until the tasks are listed."""
    partials, width = T.meta_var((deal.partials, int(deal.partials.shape[3]) - LSE_COLUMNS))
    lanes = math.gcd(width // 4, 32)
    with T.Kernel(partials.shape[0] * deal.kv_heads, threads=_MERGED_ROWS * lanes) as item:
        assume_aligned(partials, results.out)
        index = divide(item, deal.kv_heads)
        if index < deal.tasks[0, CUT]:
            task = find_task(deal, index, opaque(item - index * deal.kv_heads))[1]
            bands = divide(
                T.min(T.max(task.rows, 0), deal.block_m) + _MERGED_ROWS - 1, _MERGED_ROWS
            )
            if overlap:
                T.pdl_sync()
            for turn in T.serial(divide(bands - task.part + task.parts - 1, task.parts)):
                row = opaque((turn * task.parts + task.part) * _MERGED_ROWS)
                _merge_rows(results, task, row, width, lanes)
        if overlap:
            T.pdl_sync()  # Or this launch could end before that one, and let the next begin.


@T.macro
def _merge_rows(results: Results, task: Task, row: Expr, width: int, lanes: int) -> None:
    """The data is small and in L2, so latency is the bound: several parts load at once."""
    rows, first, kv_head = _MERGED_ROWS, opaque(task.index - task.part), task.kv_head
    values = T.alloc_fragment((_IN_FLIGHT, rows, width), "float32")
    peaks = T.alloc_fragment((_IN_FLIGHT, rows), "float32")
    totals = T.alloc_fragment((_IN_FLIGHT, rows), "float32")
    sums = T.alloc_fragment((rows, width), "float32")
    peak = T.alloc_fragment((rows,), "float32")
    total = T.alloc_fragment((rows,), "float32")
    kept = T.alloc_fragment((rows,), "float32")
    added = T.alloc_fragment((rows,), "float32")
    queries = T.alloc_fragment((rows,), "int32")
    T.annotate_layout({sums: merged_layout(rows, width, lanes)})

    exponent = results.partials[first, kv_head, 0, width + _EXPONENT]
    T.clear(sums)
    T.clear(total)
    T.fill(peak, online.least_float())
    for step in T.serial(divide(task.parts + _IN_FLIGHT - 1, _IN_FLIGHT)):
        for u in T.unroll(_IN_FLIGHT):
            part = opaque(first + T.min(step * _IN_FLIGHT + u, task.parts - 1))
            for g in T.Parallel(rows):
                peaks[u, g] = results.partials[part, kv_head, row + g, width + _PEAK]
                totals[u, g] = results.partials[part, kv_head, row + g, width + _TOTAL]
            for g, d in T.Parallel(rows, width):
                values[u, g, d] = results.partials[part, kv_head, row + g, d]
        for u in T.unroll(_IN_FLIGHT):
            if step * _IN_FLIGHT + u < task.parts:
                for g in T.Parallel(rows):
                    higher = T.max(peak[g], peaks[u, g])
                    kept[g] = T.exp2((peak[g] - higher) * exponent)
                    added[g] = T.exp2((peaks[u, g] - higher) * exponent)
                    total[g] = total[g] * kept[g] + totals[u, g] * added[g]
                    peak[g] = higher
                for g, d in T.Parallel(rows, width):
                    sums[g, d] = sums[g, d] * kept[g] + values[u, g, d] * added[g]

    for g in T.Parallel(rows):
        queries[g] = task.query(row + g)
        head, live = task.head(row + g, queries[g]), queries[g] < task.tile.live_rows
        factor, lse = results.conclude(peak[g], exponent, total[g], live, head)
        total[g] = factor
        peak[g] = lse
    for g, d in T.Parallel(rows, width):
        if queries[g] < task.tile.owned_rows:
            query, head = task.first_query + queries[g], task.head(row + g, queries[g])
            results.out[task.batch, query, head, d] = sums[g, d] * total[g]
    for g in T.Parallel(rows):
        if queries[g] < task.tile.owned_rows:
            query, head = task.first_query + queries[g], task.head(row + g, queries[g])
            results.lse[task.batch, head, query] = peak[g]
