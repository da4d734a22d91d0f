"""The float32 sums of `dq`, which every block of keys adds to.

A tile is kept in the order of the registers that produce it. Each warp then writes whole vectors
to shared memory, and adds its part with one bulk copy, waiting for no other warp.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.attention.backward import Tiling
from tileops_cuda.hopper import CONSUMERS, WARP, WARPGROUP
from tileops_portable.attention.programs.sequences import QUERIES, Sequences
from tileops_portable.attention.variant import STAT_ROWS
from tileops_portable.language import Buffer, Expr, assume_aligned, copy_layout, divide, opaque

_GROUP_WARPS = WARPGROUP // WARP

PRELUDE = """
__device__ __forceinline__ int warp_part(const void* tile, int offset) {
  return __shfl_sync(~0u, int(__cvta_generic_to_shared(tile)) + offset, 0);
}
__device__ __forceinline__ void bulk_add(float* sums, int values, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               "cp.async.bulk.commit_group;"
               ::"l"(sums), "r"(values), "r"(bytes) : "memory");
}
__device__ __forceinline__ void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
"""


def _position(row: Expr, column: Expr, width: int, groups: int = CONSUMERS) -> Expr:
    """Where an element lies in its tile: by warp, then pair of columns in a thread, then lane.
    So many warpgroups split the columns."""
    share = width // groups
    warp = column // share * _GROUP_WARPS + row // 16
    pair = column % share // 8 * 2 + row % 16 // 8
    return (warp * (share // 4) + pair) * 2 * WARP + row % 8 * 8 + column % 8


def _own_warp(groups: int) -> Expr:
    return (T.get_thread_binding() - WARPGROUP) // WARP % (groups * _GROUP_WARPS)


@dataclass(frozen=True)
class Outgoing:
    accumulator: Buffer
    tile: Buffer
    groups: int
    address: Expr
    """Of this warp's part. Given a pointer, TileLang would fence again after every `send`."""


@T.macro
def alloc_outgoing(accumulator: Buffer, groups: int = CONSUMERS) -> Outgoing:
    size = int(accumulator.shape[2])
    outgoing = T.alloc_shared((size,), "float32")
    offset = T.meta_var(_own_warp(groups) * (4 * size // (groups * _GROUP_WARPS)))
    address = T.call_extern("int32", "warp_part", outgoing.access_ptr("r"), offset)
    return Outgoing(accumulator, outgoing, groups, address)


def wait_until_read() -> Expr:
    return T.call_extern("handle", "bulk_wait_read")


@T.macro
def stage(values: Buffer, outgoing: Outgoing) -> None:
    """Its fence also covers the warp's earlier stores to shared memory."""
    wait_until_read()
    T.sync_warp()
    write_staged(values, outgoing.tile, outgoing.groups)


@T.macro
def write_staged(values: Buffer, tile: Buffer, groups: int = CONSUMERS) -> None:
    width = int(values.shape[1])
    for i, d in T.Parallel(STAT_ROWS, width):
        tile[_position(i, d, width, groups)] = values[i, d]
    T.fence_proxy_async()
    T.sync_warp()


@T.macro
def send(outgoing: Outgoing, head: Expr, row: Expr) -> None:
    warps = T.meta_var(outgoing.groups * _GROUP_WARPS)
    size = int(outgoing.tile.shape[0]) // warps
    own_head, tile = inside(outgoing.accumulator, head, row)
    warp = pipeline.uniform(_own_warp(outgoing.groups))
    T.assume(T.And(warp >= 0, warp < warps))
    if T.shuffle_elect(WARP):
        sums = T.meta_var(T.address_of(outgoing.accumulator[own_head, tile, warp * size]))
        T.call_extern("handle", "bulk_add", sums, outgoing.address, 4 * size)


@T.macro
def add_directly(values: Buffer, accumulator: Buffer, head: Expr, row: Expr) -> None:
    """From registers, where shared memory has no room for the tile."""
    width = int(values.shape[1])
    own_head, tile = inside(accumulator, head, row)
    for i, d in T.Parallel(STAT_ROWS, width):
        T.atomic_add(accumulator[own_head, tile, _position(i, d, width)], values[i, d])


@T.macro
def inside(accumulator: Buffer, head: Expr, row: Expr) -> tuple[Expr, Expr]:
    """A tile's index, which needs no check: every length is clamped as it is read."""
    own_head, tile = opaque(head), opaque(row // STAT_ROWS)
    T.assume(T.And(own_head >= 0, own_head < accumulator.shape[0]))
    T.assume(T.And(tile >= 0, tile < accumulator.shape[1]))
    return own_head, tile


@T.macro
def write_dq(
    sequences: Sequences, accumulator: Buffer, dq: Buffer, tiling: Tiling, scale: Expr
) -> None:
    heads, width = dq.shape[2], T.meta_var(tiling.width)
    with T.Kernel(sequences.slots(QUERIES, STAT_ROWS) * heads, threads=256) as item:
        assume_aligned(accumulator, dq)
        sums = T.alloc_fragment((STAT_ROWS, width), "float32")
        T.annotate_layout({sums: copy_layout(sums.shape, 4)})
        slot = divide(item, heads)
        head = opaque(item - slot * heads)
        span, row = sequences.find(QUERIES, STAT_ROWS, slot)
        for i, d in T.Parallel(STAT_ROWS, width):
            sums[i, d] = accumulator[head, slot, _position(i, d, width, tiling.dq_groups)]
        if int(accumulator.shape[2]) > STAT_ROWS * width:
            # Ordered sums are not cleared, and have no mark where no key is seen.
            if T.reinterpret(accumulator[head, slot, STAT_ROWS * width], "int32") == 0:
                T.clear(sums)
        for i, d in T.Parallel(STAT_ROWS, width):
            if row + i < span.queries.limit:
                dq[span.batch, row + i, head, d] = sums[i, d] * scale
