"""GEMM on Hopper. `product_loop.py` has the schedule."""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.matmul.gemm import BLOCK_K, BLOCK_M
from tileops_cuda.matmul.programs import product_loop
from tileops_cuda.matmul.programs.product_loop import Stages
from tileops_portable.language import Buffer, Expr, assume_aligned, window
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import (
    GemmTiles,
    add_up_slices,
    apply_epilogue,
    gemm_signature,
)


def _load(tiles: GemmTiles, stages: Stages, block_n: int, item: Expr) -> None:
    layer, row, column = tiles.locate(item)
    first, k_blocks = tiles.k_range(layer)
    product_loop.stream(
        stages,
        k_blocks,
        lambda k: tiles.a_tile(layer, row, first + k, BLOCK_M),
        lambda k: tiles.b_tile(layer, column, first + k, block_n),
    )


@T.macro
def _compute(
    tiles: GemmTiles, stages: Stages, block_n: int, tensors: tuple[Buffer, ...], item: Expr
) -> None:
    bias, out, partials = tensors
    product = T.alloc_fragment((BLOCK_M, block_n), "float32")
    layer, row, column = tiles.locate(item)
    _, k_blocks = tiles.k_range(layer)
    product_loop.multiply(stages, k_blocks, product, tiles.variant.trans_a, tiles.variant.trans_b)
    if tiles.split:
        assume_aligned(partials)
        T.copy(product, window(partials, layer, row, column, (BLOCK_M, block_n)))
    else:
        apply_epilogue(tiles.variant, product, bias, column)
        product_loop.store(stages, product, out, (layer, row, column))


def hopper_gemm(variant: GemmVariant, block_n: int, stage_count: int) -> Any:
    A, B, Bias, Out, Partials = gemm_signature(variant)

    @T.prim_func
    def program(a: A, b: B, bias: Bias, out: Out, partials: Partials, blocks: T.int32) -> None:
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        tiles = GemmTiles(variant, (a, b, out, partials), (BLOCK_M, block_n, BLOCK_K))
        with T.Kernel(blocks, threads=pipeline.THREADS, prelude=pipeline.PRELUDE) as block:
            shapes = tiles.a_shape(BLOCK_M), tiles.b_shape(block_n)
            dtypes = variant.dtype, variant.out_dtype
            stages = product_loop.alloc_stages(stage_count, shapes, dtypes)
            product_loop.take_turns(
                (block, tiles.count, blocks),
                partial(_load, tiles, stages, block_n),
                partial(_compute, tiles, stages, block_n, (bias, out, partials)),
            )
        if tiles.split:
            add_up_slices(variant, partials, bias, out)

    return program
