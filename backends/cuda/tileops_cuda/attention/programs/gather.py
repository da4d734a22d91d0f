"""Gather rows of `q`, `k` and `v` into shared memory with one warpgroup, whatever the page size.

Eight threads copy a row, so that together they read a whole line of the cache. Such a team has up
to eight rows of a tile. Each of its threads works out where one of them lies, and shuffles pass
that round. A row that the task must not use arrives as zeros.

FP8 codes land in a staging area, and the thread that asked for them widens them from there. So no
thread waits for another, and the wait for memory is spent on earlier codes.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.pipeline import MISSING, Ring, row_offset
from tileops_portable.attention.programs.sequences import Sequences, checked_page
from tileops_portable.attention.programs.tasks import Task
from tileops_portable.authoring import VECTOR_BYTES
from tileops_portable.language import Buffer, Expr, opaque, quotient

_LANES = 8
_TEAMS = WARPGROUP // _LANES
_LINE = _LANES * VECTOR_BYTES

# Loads 8 codes, and stores them as 16-bit values. A code has so few bits that its float32's upper
# half is its bfloat16.
_WIDEN = """
__device__ __forceinline__ long long load_codes(const void* at) { return *(const long long*)at; }
__device__ __forceinline__ int widen_pair(unsigned short codes, bool bfloat16) {
  int pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  if (bfloat16)
    asm("{ .reg .b16 low, high; .reg .b32 x, y; mov.b32 {low, high}, %0;"
        "cvt.f32.f16 x, low; cvt.f32.f16 y, high; prmt.b32 %0, x, y, 0x7632; }" : "+r"(pair));
  return pair;
}
__device__ __forceinline__ void widen(void* to, long long codes, bool bfloat16) {
  *(int4*)to = make_int4(widen_pair(codes, bfloat16), widen_pair(codes >> 16, bfloat16),
                         widen_pair(codes >> 32, bfloat16), widen_pair(codes >> 48, bfloat16));
}
"""
PRELUDE = pipeline.PRELUDE + pipeline.GATHER_PRELUDE + _WIDEN
# A load may not pass an earlier store, so the codes of so many rows are all loaded first.
_ROWS_AT_ONCE = 4


def _lane() -> Expr:
    return T.get_thread_binding() % _LANES


def _row(n: Expr) -> Expr:
    """Of the tile, for this thread's team."""
    return T.get_thread_binding() // _LANES + n * _TEAMS


@T.macro
def _start_copying(tensor: Buffer, own_offset: Expr, tiles: Buffer, slot: tuple[Expr, ...]) -> None:
    """A tile has the tensor's dtype. `own_offset` is that of the row that this thread looked up."""
    rows, width = map(int, tiles.shape[-2:])
    size, first_lane = tensor.dtype.bytes, T.meta_var(T.get_thread_binding() % WARP - _lane())
    mine = own_offset
    for n in tuple(range(rows // _TEAMS)):
        offset = T.shfl_sync(mine, first_lane + n)
        for line in tuple(range(0, width * size, _LINE)):
            byte = T.meta_var(line + _lane() * VECTOR_BYTES)
            # Past the head's last channel come zeros.
            whole = line + _LINE <= int(tensor.shape[3]) * size
            row = (
                offset
                if whole
                else T.Select(byte < tensor.shape[3] * size, offset, T.int64(MISSING))
            )
            to = T.meta_var(T.address_of(tiles[(*slot, _row(n), byte // size)]))
            T.call_extern("handle", "copy_vector", to, tensor.data, row, byte)


@T.macro
def start_loading_queries(task: Task, q: Buffer, shared: Buffer) -> None:
    row = opaque(_row(_lane()))
    query = opaque(task.query(row))
    place = T.meta_var((task.batch, task.first_query + query, task.head(row, query)))
    _start_copying(q, row_offset(q, place, row < task.rows), shared, ())


@dataclass(frozen=True)
class Keys:
    """A task's keys, and this thread's own among those of one block."""

    sequences: Sequences
    task: Task
    block_n: int
    entry: Buffer
    """Of the block table, as it was read. Checking it would wait for the read."""
    row: Buffer

    def offset(self, tensor: Buffer) -> Expr:
        if not self.sequences.variant.paged:
            place = (self.task.batch, self.row[0], self.task.kv_head)
            return row_offset(tensor, place, self.entry[0] >= 0)
        page = opaque(checked_page(self.entry[0], tensor.shape[0]))
        return row_offset(tensor, (page, self.row[0], self.task.kv_head), page < tensor.shape[0])


@T.macro
def alloc_keys(sequences: Sequences, task: Task, block_n: int) -> Keys:
    entry = T.alloc_local((1,), sequences.block_table.dtype)
    row = T.alloc_local((1,), "int32")
    return Keys(sequences, task, block_n, entry, row)


@T.macro
def look_up(keys: Keys, done: Expr) -> None:
    """For the block that follows so many, from last to first. There may be none."""
    sequences, tile = keys.sequences, keys.task.tile
    key = opaque(tile.first_key + (tile.blocks - 1 - done) * keys.block_n + _row(_lane()))
    keys.entry[0] = -1
    keys.row[0] = key
    if T.And(done < tile.blocks, key < tile.key_end):
        if sequences.variant.paged:
            index = opaque(quotient(key, sequences.page))
            keys.row[0] = key - index * sequences.page
            keys.entry[0] = sequences.block_table[keys.task.sequence, index]
        else:
            keys.entry[0] = 0


@T.macro
def load(ring: Ring, step: Expr, tensor: Buffer, own_offset: Expr, slots: Buffer) -> None:
    ring.wait_empty(step)
    _start_copying(tensor, own_offset, slots, (opaque(ring.slot(step)),))
    ring.commit_copies(step)


@T.macro
def stage(tensor: Buffer, own_offset: Expr, staging: Buffer) -> None:
    """One group of copies. For a block past the last, they read nothing."""
    _start_copying(tensor, own_offset, staging, ())
    T.ptx_commit_group()


@T.macro
def widen(ring: Ring, step: Expr, staging: Buffer, slots: Buffer) -> None:
    """One of `k` and `v`, while the other's codes are on their way."""
    rows, width = map(int, slots.shape[1:])
    slot = opaque(ring.slot(step))
    # Half of the threads take their later 8 codes first, which puts each access in other banks.
    flip = opaque((T.get_thread_binding() // 4 + T.get_thread_binding() // 8) % 2)
    codes = T.alloc_local((2 * _ROWS_AT_ONCE,), "int64")
    T.ptx_wait_group(1)
    ring.wait_empty(step)
    for line in tuple(range(0, width, _LINE)):
        if True if line + _LINE <= width else line + _lane() * VECTOR_BYTES < width:
            columns = [line + _lane() * VECTOR_BYTES + (flip + half) % 2 * 8 for half in (0, 1)]
            for first in tuple(range(0, rows // _TEAMS, _ROWS_AT_ONCE)):
                places = [(_row(first + n), c) for n in range(_ROWS_AT_ONCE) for c in columns]
                for n in tuple(range(len(places))):
                    at = T.meta_var(T.address_of(staging[places[n]]))
                    codes[n] = T.call_extern("int64", "load_codes", at)
                for n in tuple(range(len(places))):
                    to = T.meta_var(T.address_of(slots[(slot, *places[n])]))
                    T.call_extern("handle", "widen", to, codes[n], slots.dtype == "bfloat16")
    ring.commit(step)
