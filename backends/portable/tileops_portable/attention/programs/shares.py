"""Deal the keys of a ragged batch out evenly, for a few queries over many keys.

Lay all the sequences' blocks of keys end to end, and give each worker an equal range. A *share*
is the part of one sequence that falls in one range. A sequence that is a single share is finished
by its worker. The others leave partial outputs, at most two for each worker, which `merge.py`
combines. The lengths are read on the device, and the result does not depend on timing.

A worker is one block for each tile of rows. A row is one query of one head: the heads that share a
key head lie together, so that a key is read once for all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import tilelang.language as T

from tileops_portable.attention.programs.mask import QueryTile, Reach, query_tile
from tileops_portable.attention.programs.sequences import Sequences, Span
from tileops_portable.attention.programs.softmax import Softmax, conclude
from tileops_portable.attention.programs.transfers import Team, alloc_places, gather
from tileops_portable.attention.variant import LSE_COLUMNS
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import Buffer, Expr, divide, opaque, quotient, strided

_RUNS = 32


def scratch_types(v_width: int, dtype: str = "float32") -> tuple[Buffer, Buffer]:
    """`partials [slot, query, head, column]`, and `directory`: each sequence's first and last
    worker."""
    partials = strided("partials", (None, None, None, v_width + LSE_COLUMNS), dtype)
    return partials, T.Tensor((T.dynamic("directory_size"), 2), "int32")


def partial_slot(worker: Expr, starts_sequence: Expr) -> Expr:
    return 2 * worker + T.if_then_else(starts_sequence, 1, 0)


def partial_lse(partials: Buffer, row: tuple[Expr, ...]) -> Expr:
    """The float32 after a row's output. In a row of 16-bit values, it takes two columns."""
    column = partials.shape[3] - LSE_COLUMNS
    if partials.dtype.bits == 32:
        return partials[(*row, column)]
    low, high = (
        T.cast(T.reinterpret(partials[(*row, column + i)], "uint16"), "uint32") for i in (0, 1)
    )
    return T.reinterpret(high << 16 | low, "float32")


def _store_partial_lse(partials: Buffer, row: tuple[Expr, ...], lse: Expr) -> None:
    pieces = [lse]
    if partials.dtype.bits == 16:
        halves = (T.cast(T.reinterpret(lse, "uint32") >> shift, "uint16") for shift in (0, 16))
        pieces = [T.reinterpret(half, partials.dtype) for half in halves]
    for i, piece in enumerate(pieces):
        T.buffer_store(partials, piece, [*row, partials.shape[3] - LSE_COLUMNS + i])


@dataclass(frozen=True)
class Split:
    sequences: Sequences
    reach: Reach
    block_n: int
    kv_heads: Expr
    sinks: Buffer
    out: Buffer
    lse: Buffer
    partials: Buffer
    directory: Buffer
    setup: int = 0
    """What starting a sequence costs, in blocks."""
    least_cost: int = 2
    """Of a worker's range, where there are workers to spare. Less is not worth a merge."""
    even_workers: Expr = None
    """If given, a ragged batch uses only so many when its sequences turn out to be equal."""

    @property
    def workers(self) -> Expr:
        return self.partials.shape[0] // 2

    def most(self, total: Expr) -> Expr:
        """The workers to use, for that cost of all sequences."""
        if self.even_workers is None or not self.sequences.variant.ragged_keys:
            return self.workers
        equal = total == self.sequences.count * self.cost(0)
        return T.Select(equal, self.even_workers, self.workers)

    def sink(self, head: Expr) -> Expr:
        return None if self.sequences.variant.sinks is None else self.sinks[head]

    def row_tiles(self, block_m: int) -> Expr:
        return T.ceildiv(self.out.shape[1] * (self.out.shape[2] // self.kv_heads), block_m)

    def grid(self, block_m: int) -> Expr:
        return self.workers * self.kv_heads * self.row_tiles(block_m)

    def cost(self, sequence: Expr) -> Expr:
        """In blocks of keys. With a window, this count can be one too low. The sequence's last
        share takes the extra block."""
        seen = T.min(self.sequences.key_count(sequence), self.reach[0] + self.out.shape[1])
        return quotient(T.max(seen, 1) + self.block_n - 1, self.block_n) + self.setup


@dataclass(frozen=True)
class Worker:
    index: Expr
    kv_head: Expr
    group: Expr
    """The heads that share a key head."""
    row: Expr
    begin: Expr
    end: Expr
    """Its range of the blocks."""
    sequence: Expr
    start: Expr
    """A sequence at or before its first, and where that starts."""

    def query(self, i: Expr) -> Expr:
        return quotient(self.row + i, self.group)

    def head(self, i: Expr, query: Expr) -> Expr:
        return (self.kv_head - query) * self.group + self.row + i


@dataclass(frozen=True)
class Share:
    worker: Worker
    span: Span
    tile: QueryTile
    starts: Expr
    ends: Expr
    """Whether it holds the sequence's first block, and its last."""

    @property
    def whole(self) -> Expr:
        return T.And(self.starts, self.ends)

    @property
    def slot(self) -> Expr:
        return partial_slot(self.worker.index, self.starts)


@T.macro
def find_worker(split: Split, item: Expr, block_m: int) -> Worker:
    """Every thread of the block calls it."""
    count, ragged = split.sequences.count, split.sequences.variant.ragged_keys
    row_tiles = opaque(split.row_tiles(block_m))
    rank = divide(item, row_tiles)
    index = divide(rank, split.kv_heads)
    _prefetch_table(split, index)
    found = T.alloc_local((3,), "int32")  # The total cost; a sequence; its start.
    T.clear(found)
    if ragged:
        run = divide(count + _RUNS - 1, _RUNS)
        runs = _add_up_runs(split, run)
        for i in T.serial(_RUNS):
            found[0] += runs[i]
    else:
        found[0] = count * opaque(split.cost(0))
    total = opaque(found[0])
    used = opaque(T.min(T.max(total // split.least_cost, count), split.most(total)))
    begin, end = _cut(total, index, used), _cut(total, index + 1, used)
    if ragged:
        found[0] = 0
        for i in T.serial(_RUNS):
            found[0] += runs[i]
            found[1] = T.if_then_else(found[0] <= begin, (i + 1) * run, found[1])
            found[2] = T.if_then_else(found[0] <= begin, found[0], found[2])
    else:
        found[1] = divide(begin, opaque(split.cost(0)))
        found[2] = found[1] * opaque(split.cost(0))
    return Worker(
        index,
        opaque(rank - index * split.kv_heads),
        divide(split.out.shape[2], split.kv_heads),
        opaque(item - rank * row_tiles) * block_m,
        begin,
        end,
        opaque(found[1]),
        opaque(found[2]),
    )


def _cut(total: Expr, index: Expr, parts: Expr) -> Expr:
    """`total * index // parts`, at most `total`, with no overflow."""
    each, index = divide(total, parts), opaque(T.min(index, parts))
    return opaque(index * each + divide(index * opaque(total - each * parts), parts))


@T.macro
def _prefetch_table(split: Split, worker: Expr) -> None:
    """Where the worker starts if all sequences are full: this miss then overlaps the lengths'."""
    if split.sequences.variant.paged:
        count, pages = split.sequences.block_table.shape
        workers = T.meta_var(split.workers if split.even_workers is None else split.even_workers)
        sequence = _cut(count, worker, workers)
        page = _cut(pages, opaque(worker * count - sequence * workers), workers)
        T.prefetch_l2(split.sequences.block_table[sequence, T.min(page, pages - 1)])


@T.macro
def _add_up_runs(split: Split, run: Expr) -> Buffer:
    """The cost of each run of so many sequences."""
    sums = T.alloc_fragment((_RUNS,), "int32")
    runs = T.alloc_shared((_RUNS,), "int32", scope="shared")
    T.clear(sums)
    for step in T.serial(run):
        for i in T.Parallel(_RUNS):
            sequence = i * run + step
            sums[i] += T.if_then_else(sequence < split.sequences.count, split.cost(sequence), 0)
    T.copy(sums, runs)
    T.sync_threads()
    return runs


@T.macro
def for_each_share(split: Split, worker: Worker, serve: Callable[[Share], None]) -> None:
    cursor = T.alloc_local((2,), "int32")
    cursor[0] = worker.sequence
    cursor[1] = worker.start
    while cursor[1] < worker.end:
        sequence = opaque(cursor[0])
        T.assume(sequence >= 0)
        origin, blocks = opaque(cursor[1] + split.setup), opaque(split.cost(sequence) - split.setup)
        first, end = (
            opaque(T.max(worker.begin - origin, 0)),
            opaque(T.min(worker.end - origin, blocks)),
        )
        if first < end:
            serve(_share(split, worker, sequence, (first, end, blocks)))
        cursor[0] = sequence + 1
        cursor[1] = origin + blocks


def _share(split: Split, worker: Worker, sequence: Expr, part: tuple[Expr, ...]) -> Share:
    first, end, blocks = part
    span, piece = split.sequences.span(sequence), split.sequences.variant.piece
    tile = query_tile(span, split.reach, 0, split.out.shape[1], split.block_n, piece)
    last = T.if_then_else(end == blocks, tile.blocks, T.min(end, tile.blocks))
    first_key = opaque(tile.first_key + first * split.block_n)
    tile = replace(tile, first_key=first_key, blocks=opaque(T.max(last - first, 0)))
    return Share(worker, span, tile, first == 0, end == blocks)


@T.macro
def find_queries(worker: Worker, queries: Buffer) -> None:
    for i in T.Parallel(queries.shape[0]):
        queries[i] = worker.query(i)


@T.macro
def start_loading_rows(share: Share, q: Buffer, shared: Buffer, team: Team | None = None) -> None:
    """The copies are not committed."""
    query, head = alloc_places(shared.shape[0], team)
    for i in T.Parallel(shared.shape[0]):
        query[i] = share.worker.query(i)
        head[i] = share.worker.head(i, query[i])
    for i, d in gather(shared.shape, team):
        shared[i, d] = q[share.span.batch, query[i], head[i], d]


@T.macro
def finish_rows(
    split: Split, share: Share, softmax: Softmax, queries: Buffer, scale_log2: Expr
) -> None:
    """Write the share's lse; `rescale` becomes the factor that normalises its output."""
    worker, batch, rows = share.worker, share.span.batch, softmax.peak.shape[0]
    total = T.alloc_fragment((rows,), "float32")
    T.reduce_sum(softmax.lane_totals, total, dim=1)
    for i in T.Parallel(rows):
        sink = split.sink(worker.head(i, queries[i]))
        if sink is not None:
            # The merge adds the sink of a sequence that was cut; here it gets no weight.
            sink = T.if_then_else(share.whole, T.cast(sink, "float32"), T.min_value("float32") / 2)
        live = queries[i] < share.tile.live_rows
        factor, row_lse = conclude(softmax.peak[i] * scale_log2, total[i], live, sink)
        softmax.rescale[i] = factor
        total[i] = row_lse
    if share.whole:
        for i in T.Parallel(rows):
            split.lse[batch, worker.head(i, queries[i]), queries[i]] = total[i]
    else:
        for i in T.Parallel(rows):
            row = T.meta_var((share.slot, queries[i], worker.head(i, queries[i])))
            _store_partial_lse(split.partials, row, total[i] * LOG2_E)
    if worker.kv_head + worker.row == 0:
        if share.starts:
            split.directory[batch, 0] = worker.index
        if share.ends:
            split.directory[batch, 1] = worker.index


@T.macro
def store_rows(
    worker: Worker, values: Buffer, tensor: Buffer, index: Expr, column: int = 0
) -> None:
    """Write a tile of rows to `tensor[index]`, which is `[query, head, column]`."""
    queries = T.alloc_fragment((values.shape[0],), "int32")
    find_queries(worker, queries)
    for i, d in T.Parallel(*values.shape):
        tensor[index, queries[i], worker.head(i, queries[i]), column + d] = values[i, d]


@T.macro
def store_share(split: Split, share: Share, output: Buffer) -> None:
    if share.whole:
        store_rows(share.worker, output, split.out, share.span.batch)
    else:
        store_rows(share.worker, output, split.partials, opaque(share.slot))
