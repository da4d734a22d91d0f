"""The producer's side of Hopper's `forward.py`: a planner and a streamer, of one warp each.

The planner finds the block's next tile, posts it, and loads its `q`. With packed sequences that
takes a search, which would otherwise leave the consumers idle. The streamer follows its route, and
loads `k`, `v` and any bias into rings.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.attention.programs import consumer, transfers
from tileops_cuda.attention.programs.consumer import Shared
from tileops_cuda.attention.programs.schedule import Schedule, locate, next_item
from tileops_cuda.attention.tiling import Tiling
from tileops_cuda.hopper import SWIZZLE_BYTES, WARP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs.mask import Reach, query_tile
from tileops_portable.attention.programs.sequences import QUERIES, Sequences
from tileops_portable.attention.programs.transfers import Corner
from tileops_portable.authoring import VECTOR_BYTES, ceil_div
from tileops_portable.language import Buffer, Expr, divide, opaque

_LINE_BYTES = 128
# The two meet at these named barriers. Polling for so long would slow the consumers.
_POSTED, _WANTED = 7, 8
# The next tile is chosen so many blocks before this one's last is loaded. Tiles that were taken any
# sooner would leave the processors with uneven ends.
_NOTICE = 3
PRELUDE = """
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
"""


@dataclass(frozen=True)
class StagedBias:
    tensor: Buffer
    slots: Buffer
    ring: Ring
    pairwise: bool
    """If not, all queries share its first row."""

    def at(self, step: Expr, i: Expr, j: Expr) -> Expr:
        return self.slots[self.ring.slot(step), i if self.pairwise else 0, j]


@T.macro
def _load_bias(bias: StagedBias, step: Expr, corner: Corner, key: Expr) -> None:
    (batch, row, head), (_, rows, columns) = corner, bias.slots.shape
    batch_there = opaque(T.min(batch, bias.tensor.shape[0] - 1))
    head_there = opaque(T.min(head, bias.tensor.shape[1] - 1))
    first = row if bias.pairwise else 0
    bias.ring.wait_empty(step)
    T.tma_copy(
        bias.tensor[batch_there, head_there, first : first + rows, key : key + columns],
        bias.slots[bias.ring.slot(step), :, :],
        barrier=bias.ring.barrier(step),
    )
    bias.ring.commit(step)


@T.macro
def alloc_route() -> Buffer:
    """For a tile's blocks of keys, the last one's first key, its key head and its corner. No blocks
    means that the work is done."""
    route = T.alloc_shared((6,), "int32", scope="shared")
    return route


def _post(route: Buffer, values: tuple[Expr, ...]) -> None:
    for index, value in enumerate(values):
        T.buffer_store(route, value, [index])
    T.evaluate(pipeline.named_arrive(_POSTED, 2 * WARP))


@T.macro
def _prefetch(q: Buffer, corner: Corner, rows: Expr, width: int) -> None:
    """Into L2, since its place in shared memory comes free only just before it is needed."""
    batch, first, head = corner
    line = T.meta_var(_LINE_BYTES // q.dtype.bytes)
    per_row = T.meta_var(ceil_div(width, line))
    index = T.alloc_var("int32", init=T.get_thread_binding() % WARP)
    while index < rows * per_row:
        row, column = first + index // per_row, T.min(index % per_row * line, q.shape[3] - 1)
        T.call_extern("handle", "prefetch_line", T.address_of(q[batch, row, head, column]))
        index += WARP


@T.macro
def _load_queries(tiling: Tiling, shared: Shared, q: Buffer, corner: Corner, turn: Expr) -> None:
    batch, row, head = corner
    rows = T.meta_var(tiling.queries)
    # Only a whole tile can be copied across the panels of its swizzle.
    panel = T.meta_var(tiling.width if tiling.heads == 1 else SWIZZLE_BYTES // q.dtype.bytes)
    for h in tuple(range(tiling.heads)):
        for column in tuple(range(0, tiling.width, panel)):
            T.tma_copy(
                q[batch, row : row + rows, head + h, column : column + panel],
                shared.q[h * rows : (h + 1) * rows, column : column + panel],
                barrier=shared.q_ring.barrier(turn),
            )


@T.macro
def plan(
    tiling: Tiling,
    shared: Shared,
    route: Buffer,
    sequences: Sequences,
    schedule: Schedule,
    tensors: tuple[Buffer, ...],
    reach: Reach,
    grid: tuple[Expr, Expr],
) -> None:
    q, k, counter = tensors
    block, blocks = grid
    variant, q_ring = sequences.variant, shared.q_ring
    item = T.alloc_var("int32", init=block)
    turn = T.alloc_var("int32", init=0)
    while item < schedule.count:
        slot, head_group = locate(schedule, item)
        head = head_group * tiling.heads
        span, row = sequences.find(QUERIES, tiling.queries, slot)
        align = VECTOR_BYTES if variant.biased else 1
        tile = query_tile(span, reach, row, tiling.queries, tiling.block_n, align)
        if tile.owned_rows > 0 if variant.varlen else True:
            kv_head = divide(head, divide(q.shape[2], k.shape[2]))
            corner, last = (span.batch, row, head), consumer.last_block(tile, tiling.block_n)
            _post(route, (tile.blocks, last, kv_head, *corner))
            if not tiling.holds_q:
                for h in tuple(range(tiling.heads)):
                    _prefetch(q, (span.batch, row, head + h), tile.owned_rows, tiling.width)
            q_ring.wait_empty(turn)
            scaled = T.meta_var((span.sequence, kv_head) if variant.has_scales else ())
            shared.post((*tile.values(), *corner, *scaled))
            _load_queries(tiling, shared, q, corner, turn)
            q_ring.commit(turn)
            turn += 1
            pipeline.named_sync(_WANTED, 2 * WARP)
        item = next_item(block, blocks, turn, counter)
    _post(route, (0,))
    q_ring.wait_empty(turn)
    shared.post((0,))
    q_ring.commit(turn)


@T.macro
def stream(
    tiling: Tiling, shared: Shared, route: Buffer, k: Buffer, v: Buffer, bias: StagedBias | None
) -> None:
    block_n, cluster = T.meta_var(tiling.block_n), T.meta_var(tiling.cluster)
    step = T.alloc_var("int32", init=0)
    pipeline.named_sync(_POSTED, 2 * WARP)
    while route[0] > 0:
        blocks, last, kv_head, batch, row, head = [opaque(route[i]) for i in tuple(range(6))]
        transfers.load(shared.k_ring, step, k, (batch, last, kv_head), shared.k, cluster)
        if bias is not None:
            _load_bias(bias, step, (batch, row, head), last)
        for done in T.serial(blocks):
            key = opaque(last - done * block_n)
            if done == T.max(blocks - _NOTICE, 0):
                pipeline.named_arrive(_WANTED, 2 * WARP)
            if done + 1 < blocks:
                following = T.meta_var((batch, key - block_n, kv_head))
                transfers.load(shared.k_ring, step + 1, k, following, shared.k, cluster)
                if bias is not None:
                    _load_bias(bias, step + 1, (batch, row, head), key - block_n)
            transfers.load(shared.v_ring, step, v, (batch, key, kv_head), shared.v, cluster)
            step += 1
        pipeline.named_sync(_POSTED, 2 * WARP)
