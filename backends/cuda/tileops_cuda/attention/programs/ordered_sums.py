"""Add to the sums of `dq` in the order of the keys, so that their bits repeat.

Each consumer's half of a tile of sums ends in a mark: the last slot of keys that has added to it.
A spare warp waits for the mark of the keys before its own, adds the half that its consumer has
staged, and leaves its own mark. The first keys store instead, so only the marks need clearing.
Blocks start in the order of their keys, so the one that is waited for is always running or done.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.attention.backward import BLOCK_M
from tileops_cuda.attention.programs import query_accumulator
from tileops_cuda.attention.programs.backward_walk import Work, advance, start_walk
from tileops_cuda.hopper import CONSUMERS, WARP, WARPGROUP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs.mask import Reach, key_tile
from tileops_portable.language import Buffer, Expr, opaque

PRELUDE = """
__device__ __forceinline__ void wait_for_mark(const float* mark, int wanted) {
  int found;
  do asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(found) : "l"(mark) : "memory");
  while (found != wanted);
}
__device__ __forceinline__ void leave_mark(float* mark, int value) {
  asm volatile("cp.async.bulk.wait_group 0; st.release.gpu.global.b32 [%0], %1;"
               ::"l"(mark), "r"(value) : "memory");
}
__device__ __forceinline__ void bulk_store(float* sums, int values, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               "cp.async.bulk.commit_group;"
               ::"l"(sums), "r"(values), "r"(bytes) : "memory");
}
__device__ __forceinline__ int shared_address(const void* tile) {
  return int(__cvta_generic_to_shared(tile));
}
"""


@dataclass(frozen=True)
class Handover:
    """Consumer `c` stages its half in slot `c` of the ring."""

    tile: Buffer
    ring: Ring

    def turn(self, step: Expr, consumer: Expr) -> Expr:
        return opaque(CONSUMERS * step + consumer)


@T.macro
def alloc_handover(width: int) -> Handover:
    staged = T.alloc_shared((BLOCK_M * width,), "float32")
    return Handover(staged, pipeline.alloc_ring(CONSUMERS, WARPGROUP // WARP, WARP))


@T.macro
def hand_over(values: Buffer, handover: Handover, step: Expr, consumer: Expr) -> None:
    """A step of -1 waits for nothing and sends nothing. The fence also covers the warp's earlier
    stores to shared memory."""
    turn = handover.turn(T.max(step, 0), consumer)
    handover.ring.wait_empty(turn)
    query_accumulator.write_staged(values, handover.tile)
    if step >= 0:
        handover.ring.commit_warp(turn)


@T.macro
def send_in_order(
    handover: Handover, accumulator: Buffer, work: Work, reach: Reach, keys: int
) -> None:
    """For the two warps that follow the producer."""
    size = T.meta_var(int(handover.tile.shape[0]) // CONSUMERS)
    consumer = pipeline.uniform(T.get_thread_binding() // WARP - 1)
    T.assume(T.And(consumer >= 0, consumer < CONSUMERS))
    staged = T.call_extern("int32", "shared_address", handover.tile.access_ptr("r"))
    before = key_tile(work.span, reach, work.key - keys, keys, BLOCK_M)
    shared_end = opaque(
        T.if_then_else(before.blocks > 0, (before.first_block + before.blocks) * BLOCK_M, 0)
    )
    place = start_walk(work)
    if T.get_thread_binding() % WARP == 0:
        for step in T.serial(work.steps):
            offset, turn = opaque(place[1]), handover.turn(step, consumer)
            head, tile = query_accumulator.inside(accumulator, place[0], work.first_stat + offset)
            advance(work, place)
            sums = T.meta_var(T.address_of(accumulator[head, tile, consumer * size]))
            mark = T.meta_var(T.address_of(accumulator[head, tile, CONSUMERS * size + consumer]))
            half = T.meta_var((sums, staged + consumer * 4 * size, 4 * size))
            if offset < shared_end:
                T.call_extern("handle", "wait_for_mark", mark, work.slot)
                handover.ring.wait_full(turn)
                T.call_extern("handle", "bulk_add", *half)
            else:
                handover.ring.wait_full(turn)
                T.call_extern("handle", "bulk_store", *half)
            query_accumulator.wait_until_read()
            handover.ring.release(turn)
            T.call_extern("handle", "leave_mark", mark, work.slot + 1)
