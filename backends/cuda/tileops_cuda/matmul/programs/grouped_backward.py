"""The gradient of a grouped product's weights on Hopper. `product_loop.py` has the schedule.

A group's rows are the summed dimension. TMA cannot stop at a group's end, so the consumers clear
the last block's other rows, in both operands, since those rows may hold NaN.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import CONSUMERS, WARPGROUP
from tileops_cuda.matmul.grouped import BLOCK_N
from tileops_cuda.matmul.programs import product_loop
from tileops_cuda.matmul.programs.product_loop import Stages
from tileops_cuda.matmul.tiles import BLOCK_K, BLOCK_M
from tileops_portable.language import Buffer, Expr, opaque, quotient, window
from tileops_portable.matmul.programs.grouped import backward_signature
from tileops_portable.matmul.programs.groups import group_rows
from tileops_portable.matmul.programs.parts import locate_tile

_CLEARED = 3
"""The named barrier at which the consumers meet."""


def _locate(tensors: tuple[Buffer, ...], item: Expr) -> tuple[Expr, ...]:
    """The tile's corner, and its group's first row, size, and blocks of rows."""
    _, a, offsets, out = tensors
    rows, columns = T.ceildiv(out.shape[1], BLOCK_M), T.ceildiv(out.shape[2], BLOCK_N)
    corner = locate_tile(item, rows, columns, (BLOCK_M, BLOCK_N))
    first, end = map(opaque, group_rows(offsets, corner[0], a.shape[0]))
    size = opaque(pipeline.uniform(end - first))
    # An empty group multiplies one block, all cleared.
    return corner, first, size, opaque(quotient(T.max(size, 1) + BLOCK_K - 1, BLOCK_K))


def _load(tensors: tuple[Buffer, ...], stages: Stages, item: Expr) -> None:
    (_, row, column), first, _, k_blocks = _locate(tensors, item)
    product_loop.stream(
        stages,
        k_blocks,
        lambda k: window(tensors[0], 0, first + k * BLOCK_K, row, (BLOCK_K, BLOCK_M)),
        lambda k: window(tensors[1], 0, first + k * BLOCK_K, column, (BLOCK_K, BLOCK_N)),
    )


@T.macro
def _clear_rows(slots: Buffer, slot: Expr, kept: Expr) -> None:
    for i, j in T.Parallel(*slots.shape[1:]):
        if i >= kept:
            slots[slot, i, j] = 0


@T.macro
def _trim(stages: Stages, size: Expr, k: Expr) -> None:
    kept = opaque(size - k * BLOCK_K)
    if kept < BLOCK_K:
        _clear_rows(stages.a, stages.slot(), kept)
        _clear_rows(stages.b, stages.slot(), kept)
        T.fence_proxy_async()
        pipeline.named_sync(_CLEARED, CONSUMERS * WARPGROUP)


@T.macro
def _compute(tensors: tuple[Buffer, ...], stages: Stages, item: Expr) -> None:
    product = T.alloc_fragment((BLOCK_M, BLOCK_N), "float32")
    corner, _, size, k_blocks = _locate(tensors, item)
    product_loop.multiply(stages, k_blocks, product, True, False, partial(_trim, stages, size))
    product_loop.store(stages, product, tensors[3], corner)


def hopper_grouped_gemm_backward(dtype: str, index_dtype: str, stage_count: int) -> Any:
    Grad, A, Offsets, Out = backward_signature(dtype, index_dtype)

    @T.prim_func
    def program(grad: Grad, a: A, offsets: Offsets, out: Out, blocks: T.int32) -> None:
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        tiles = T.ceildiv(out.shape[1], BLOCK_M) * T.ceildiv(out.shape[2], BLOCK_N)
        with T.Kernel(blocks, threads=pipeline.THREADS, prelude=pipeline.PRELUDE) as block:
            shapes = (BLOCK_K, BLOCK_M), (BLOCK_K, BLOCK_N)
            stages = product_loop.alloc_stages(stage_count, shapes, (dtype, dtype))
            product_loop.take_turns(
                (block, out.shape[0] * tiles, blocks),
                partial(_load, (grad, a, offsets, out), stages),
                partial(_compute, (grad, a, offsets, out), stages),
            )

    return program
