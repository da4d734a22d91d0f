"""Let a launch start while the one before it ends, on cards that can.

A step of decoding is hundreds of short launches. With this, each is already on the processors when
its inputs are ready, and a product's weights are on their way while the launch before it runs.
"""

import tilelang.language as T

from tileops_portable.language import Buffer, Expr

PRELUDE = """
__device__ __forceinline__ void prefetch_bytes(const void* from, long long at, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
    ::"l"((const char*)from + at), "r"(bytes));
}
"""


@T.macro
def wait_for_inputs(overlap: bool) -> None:
    """It must come before every load and store."""
    if overlap:
        T.pdl_sync()


@T.macro
def let_next_start(overlap: bool) -> None:
    """The next launch still waits for all of this one before it reads anything."""
    if overlap:
        T.pdl_trigger()


def pass_through(overlap: bool) -> None:
    """For a short launch, which the next should not even wait to see start."""
    let_next_start(overlap)
    wait_for_inputs(overlap)


@T.macro
def prefetch_rows(matrix: Buffer, first: Expr, rows: int, start: Expr, columns: Expr) -> None:
    """Into L2. That is only a hint, and so is safe before the inputs are ready. Both `start` and
    `columns` must be multiples of 16 bytes."""
    row, size = first + T.get_thread_binding(), T.meta_var(matrix.dtype.bytes)
    count = T.min(columns, matrix.shape[1] - start)
    if T.And(T.And(row < first + rows, row < matrix.shape[0]), count > 0):
        at = (row * matrix.strides[0] + start) * size
        T.call_extern("handle", "prefetch_bytes", matrix.data, at, count * size)
