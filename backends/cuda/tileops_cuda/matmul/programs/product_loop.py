"""The loop of Hopper's grouped and convolving products: persistent, warp-specialised.

The tensor cores are the bound, so they must never wait for a load or a store. One block stays on
each SM and takes output tiles in turn:

- The producer streams tiles of `a` and `b` into a ring. It runs ahead into the next output tile
  while the consumers store this one.
- Each of two consumer warpgroups owns 64 rows, and keeps one WGMMA in flight while it
  frees the slot of the one before. Its output leaves through shared memory by TMA, which nobody
  waits for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.hopper import CONSUMERS, WARP, WARPGROUP
from tileops_cuda.matmul.tiles import BLOCK_M, STORE_BYTES
from tileops_cuda.pipeline import Ring
from tileops_portable.language import Buffer, Expr, divide

# For one thread of each warpgroup together.
_REGISTERS = 504


@dataclass(frozen=True)
class Stages:
    """A block's shared memory."""

    a: Buffer
    b: Buffer
    out: Buffer
    ring: Ring
    step: Buffer
    """How many blocks of K this thread has seen pass."""

    def slot(self) -> Expr:
        return self.ring.slot(self.step[0])


@T.macro
def alloc_stages(
    count: int,
    shapes: Sequence[Sequence[int]],
    dtypes: tuple[str, str],
    loaders: int = WARP,
) -> Stages:
    """For the shapes of `a`'s and `b`'s tiles, and the dtypes of the operands and the output."""
    a_shared = T.alloc_shared((count, *shapes[0]), dtypes[0])
    b_shared = T.alloc_shared((count, *shapes[1]), dtypes[0])
    out_shared = T.alloc_shared((BLOCK_M, STORE_BYTES // T.dtype(dtypes[1]).bytes), dtypes[1])
    T.annotate_layout({out_shared: make_swizzled_layout(out_shared)})
    ring = pipeline.alloc_ring(count, loaders)
    step = T.alloc_local((1,), "int32")
    step[0] = 0
    return Stages(a_shared, b_shared, out_shared, ring, step)


@T.macro
def take_turns(
    items: tuple[Expr, Expr, Expr],
    load: Callable[[Expr], None],
    compute: Callable[[Expr], None],
    loaders: int = WARP,
    loader_registers: int = 24,
) -> None:
    """Give each role the `range(*items)` of output tiles."""
    first, count, stride = items
    thread = T.get_thread_binding()
    if thread < WARPGROUP:
        T.dec_max_nreg(loader_registers)
        if thread < loaders:
            for turn in T.serial(divide(count - first + stride - 1, stride)):
                load(first + turn * stride)
    else:
        T.inc_max_nreg((_REGISTERS - loader_registers) // CONSUMERS)
        for turn in T.serial(divide(count - first + stride - 1, stride)):
            compute(first + turn * stride)
        T.tma_store_wait(0)


@T.macro
def stream(
    stages: Stages,
    k_blocks: Expr,
    a_tile: Callable[[Expr], Buffer],
    *b_tiles: Callable[[Expr], Buffer],
) -> None:
    """One warp loads each block of K by TMA. Several tiles of `b` lie one under another."""
    rows = T.meta_var(int(stages.b.shape[1]) // len(b_tiles))
    for k in T.serial(k_blocks):
        stages.ring.wait_empty(stages.step[0])
        slot = T.meta_var(stages.slot())
        T.tma_copy(a_tile(k), stages.a[slot, :, :], barrier=stages.ring.full[slot])
        for part in tuple(range(len(b_tiles))):
            to = T.meta_var(stages.b[slot, part * rows : (part + 1) * rows, :])
            T.tma_copy(b_tiles[part](k), to, barrier=stages.ring.full[slot])
        stages.ring.commit(stages.step[0])
        stages.step[0] += 1


@T.macro
def multiply(
    stages: Stages,
    k_blocks: Expr,
    product: Buffer,
    trans_a: bool = False,
    trans_b: bool = True,
    prepare: Callable[[Expr], None] | None = None,
) -> None:
    """`prepare` may change a block of K once it has arrived."""
    for k in T.serial(k_blocks):
        stages.ring.wait_full(stages.step[0])
        if prepare is not None:
            prepare(k)
        slot = T.meta_var(stages.slot())
        T.wgmma_gemm(
            stages.a[slot, :, :],
            stages.b[slot, :, :],
            product,
            transpose_A=trans_a,
            transpose_B=trans_b,
            policy=T.GemmWarpPolicy.FullRow,
            clear_accum=k == 0,
        )
        T.wait_wgmma(1)
        if k > 0:
            stages.ring.release(stages.step[0] - 1)
        stages.step[0] += 1
    pipeline.finish_wgmma(0, product)
    stages.ring.release(stages.step[0] - 1)


@T.macro
def store(
    stages: Stages,
    product: Buffer,
    out: Buffer,
    corner: tuple[Expr, ...],
    end: Expr = None,
    columns: int | None = None,
) -> None:
    """Write the tile at `corner`, or so many of its `columns`, less any rows from `end` on."""
    layer, row, column = corner
    total = T.meta_var(int(product.shape[1]) if columns is None else columns)
    width = T.meta_var(int(stages.out.shape[1]))
    consumer = pipeline.consumer_index()
    for part in tuple(range(0, total, width)):
        pipeline.wait_for_store(consumer)
        T.copy(product[:, part : part + width], stages.out)
        if end is None or row + 64 * (consumer + 1) <= end:
            pipeline.store_rows(stages.out, width, consumer, out, (layer, row, column + part))
        else:
            _store_some_rows(stages.out, out, row, column + part, end)


@T.macro
def _store_some_rows(shared: Buffer, out: Buffer, row: Expr, column: Expr, end: Expr) -> None:
    """TMA stops only at a tensor's end. Each warp copies the 16 rows that it has just written."""
    T.sync_warp()
    thread = T.get_thread_binding() - WARPGROUP
    vector = T.meta_var(int(shared.shape[1]) // 16)
    for pair in T.serial(8):
        i = thread // WARP * 16 + pair * 2 + thread % WARP // 16
        if row + i < end:
            for j in T.vectorized(vector):
                out[row + i, column + thread % 16 * vector + j] = shared[
                    i, thread % 16 * vector + j
                ]
