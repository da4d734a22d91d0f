"""Gather 64 rows with one warpgroup, in few instructions: each thread works out a row's address
once, and copies its vector of every panel. TileLang's own copy would redo it for each vector."""

import tilelang.language as T

from tileops_cuda.hopper.pipeline import WARPGROUP
from tileops_portable.attention.transfers import Team
from tileops_portable.language import Buffer, Expr
from tileops_portable.latent.keys import LANES, Places
from tileops_portable.latent.variant import PANEL

TEAM = Team(WARPGROUP, LANES)

PRELUDE = """
__device__ __forceinline__ void copy_vector(void* to, const void* from, long long row, int column) {
  asm volatile("{ .reg .pred missing; setp.lt.s32 missing, %2, 0;"
    "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, missing; }"
    ::"r"((unsigned)__cvta_generic_to_shared(to)), "l"((const char*)from + row + column),
      "r"((int)(row >> 32)) : "memory");
}
"""


def _rows_and_lanes(rows: int) -> Buffer:
    at_once = WARPGROUP // LANES
    layout = T.Fragment(
        (rows, LANES),
        forward_thread_fn=lambda j, lane: j % at_once * LANES + lane,
        forward_index_fn=lambda j, lane: j // at_once,
    )
    return T.Parallel(rows, LANES, loop_layout=layout)


@T.macro
def locate(cache: Buffer, places: Places, offsets: Buffer) -> None:
    """Each thread's first byte of each row; negative for a row that is not there."""
    page, row = places
    for j, lane in _rows_and_lanes(offsets.shape[0]):
        element = page[j] * cache.strides[0] + row[j] * cache.strides[1] + lane * 8
        present = page[j] < cache.shape[0]
        offsets[j, lane] = T.if_then_else(present, element * cache.dtype.bytes, T.int64(-16))


@T.macro
def start_copying(
    cache: Buffer, offsets: Buffer, slots: Buffer, slot: Expr, columns: range
) -> None:
    for j, lane in _rows_and_lanes(offsets.shape[0]):
        for column in tuple(columns[::PANEL]):
            to = T.meta_var(T.address_of(slots[slot, j, column + lane * 8]))
            T.call_extern("handle", "copy_vector", to, cache.data, offsets[j, lane], 2 * column)
