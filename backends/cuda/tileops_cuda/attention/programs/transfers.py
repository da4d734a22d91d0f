"""Move attention's tiles between the tensors and a Hopper block's shared memory."""

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARPGROUP
from tileops_cuda.pipeline import Ring
from tileops_portable.attention.programs.transfers import Corner
from tileops_portable.language import Buffer, Expr, opaque


def head_rows(tensor: Buffer, batch: Expr, row: Expr, head: Expr, shape: tuple[int, ...]) -> Buffer:
    """A tile of one head of a `[batch, row, head, channel]` tensor."""
    return tensor[batch, row : row + shape[-2], head, 0 : shape[-1]]


@T.macro
def start_loading(ring: Ring, step: Expr, tensor: Buffer, corner: Corner, slots: Buffer) -> None:
    destination = T.meta_var(slots[ring.slot(step), :, :])
    T.tma_copy(head_rows(tensor, *corner, slots.shape), destination, barrier=ring.barrier(step))


@T.macro
def load(ring: Ring, step: Expr, tensor: Buffer, corner: Corner, slots: Buffer) -> None:
    ring.wait_empty(step)
    start_loading(ring, step, tensor, corner, slots)
    ring.commit(step)


@T.macro
def zero_unused_rows(
    slots: Buffer, slot: tuple[Expr, ...], start: Expr, end: Expr, consumer: Expr
) -> None:
    """Keep rows `start..end` of a slot that has landed: a weight of 0 would not cancel a NaN in
    the others. Each consumer writes the same zeros, and so need not wait for another."""
    rows, width = slots.shape[-2:]
    per_row = int(width) // 8
    if T.Or(start > 0, end < rows):
        for turn in T.serial(T.ceildiv(rows * per_row, WARPGROUP)):
            vector = opaque(turn * WARPGROUP + T.get_thread_binding() % WARPGROUP)
            row, column = opaque(vector // per_row), opaque(vector % per_row)
            if T.And(row < rows, T.Or(row < start, row >= end)):
                for d in T.vectorized(8):
                    T.buffer_store(slots, T.cast(0, slots.dtype), [*slot, row, column * 8 + d])
        T.fence_proxy_async()
        pipeline.sync_consumer(consumer)


@T.macro
def store_tile(
    values: Buffer, shared: Buffer, tensor: Buffer, corner: Corner, rows: Expr, consumer: Expr
) -> None:
    """Write a fragment through a shared tile that is free. TMA stops at the
    tensor's end; to stop sooner, as a packed sequence must, give `rows` instead of None."""
    batch, row, head = corner
    height, width = values.shape
    if False if rows is None else rows < height:
        for i, d in T.Parallel(height, width):
            if i < rows:
                tensor[batch, row + i, head, d] = values[i, d]
    else:
        T.copy(values, shared[:, 0:width])
        pipeline.store_rows(shared, int(width), consumer, tensor, (batch, row, head, 0))
