"""Move attention's tiles between the tensors and a Hopper block's shared memory."""

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.attention.tiling import Tiling
from tileops_cuda.hopper import WARPGROUP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs.transfers import Corner
from tileops_portable.language import Buffer, Expr, opaque

# The rows of 64 channels that a warpgroup writes at once.
_BAND = WARPGROUP // 8


def head_rows(tensor: Buffer, batch: Expr, row: Expr, head: Expr, shape: tuple[int, ...]) -> Buffer:
    """A tile of one head of a `[batch, row, head, channel]` tensor."""
    return tensor[batch, row : row + shape[-2], head, 0 : shape[-1]]


@T.macro
def start_loading(
    ring: Ring, step: Expr, tensor: Buffer, corner: Corner, slots: Buffer, cluster: int = 1
) -> None:
    """The blocks of a cluster all ask for the same tile, which is read once."""
    T.tma_copy(
        head_rows(tensor, *corner, slots.shape),
        slots[ring.slot(step), :, :],
        barrier=ring.barrier(step),
        cluster_mask=2**cluster - 1 if cluster > 1 else None,
    )


@T.macro
def load(
    ring: Ring, step: Expr, tensor: Buffer, corner: Corner, slots: Buffer, cluster: int
) -> None:
    ring.wait_empty(step)
    start_loading(ring, step, tensor, corner, slots, cluster)
    ring.commit(step)


@T.macro
def zero_unused_rows(
    slots: Buffer, slot: tuple[Expr, ...], start: Expr, end: Expr, consumer: Expr
) -> None:
    """Keep rows `start..end` of a slot that has landed: a weight of 0 would not cancel a NaN in
    the others. Each consumer writes the same zeros, and so need not wait for another. The slot
    has a multiple of 16 rows, and of 64 channels."""
    rows, width = slots.shape[-2:]
    if T.Or(start > 0, end < rows):
        thread = T.get_thread_binding() % WARPGROUP
        first = opaque(T.if_then_else(start > 0, 0, T.max(end, 0) // _BAND))
        for band in T.serial(first, rows // _BAND):
            row = band * _BAND + thread // 8
            if T.Or(row < start, row >= end):
                for panel in tuple(range(0, int(width), 64)):
                    for d in T.vectorized(8):
                        column = T.meta_var(panel + thread % 8 * 8 + d)
                        T.buffer_store(slots, T.cast(0, slots.dtype), [*slot, row, column])
        T.fence_proxy_async()
        pipeline.sync_consumer(consumer)


@T.macro
def store_tile(
    tiling: Tiling,
    values: Buffer,
    shared: Buffer,
    tensor: Buffer,
    corner: Corner,
    rows: Expr,
    consumer: Expr,
) -> None:
    """Write a fragment through a shared tile that is free. TMA stops at the
    tensor's end; to stop sooner, as a packed sequence must, give `rows` instead of None."""
    batch, row, head = corner
    piece = T.meta_var(min(tiling.queries, 64))
    own = consumer * 64
    own_head = head if tiling.heads == 1 else head + consumer * (64 // piece)
    skipped = own if tiling.heads == 1 else 0
    T.copy(values, shared[:, 0 : tiling.v_width])
    if False if rows is None else rows < skipped + piece:
        pipeline.sync_consumer(consumer)
        thread = T.get_thread_binding() % WARPGROUP
        for band in T.serial(64 // _BAND):
            i = band * _BAND + thread // 8
            query = skipped + i % piece
            if query < rows:
                for panel in tuple(range(0, tiling.v_width, 64)):
                    for d in T.vectorized(8):
                        column = T.meta_var(panel + thread % 8 * 8 + d)
                        value = T.meta_var(shared[own + i, column])
                        tensor[batch, row + query, own_head + i // piece, column] = value
    else:
        T.fence_proxy_async()
        pipeline.sync_consumer(consumer)
        first = row + skipped
        for h in tuple(range(64 // piece)):
            for panel in tuple(range(0, tiling.v_width, 64)):
                T.tma_copy(
                    shared[own + h * piece : own + (h + 1) * piece, panel : panel + 64],
                    tensor[batch, first : first + piece, own_head + h, panel : panel + 64],
                    leader_scope_threads=WARPGROUP,
                )
