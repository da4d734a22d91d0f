"""GEMM on Hopper. `dense_loop.py` has the schedule."""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.programs import dense_loop
from tileops_cuda.matmul.programs.dense_block import (
    Block,
    Cut,
    CutTiles,
    Reader,
    count_blocks,
)
from tileops_cuda.matmul.programs.dense_epilogue import copy_part, finish, stream_residual
from tileops_cuda.matmul.tiles import Build
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import add_up_slices, addend_types, gemm_signature


def _second_blocks(second: CutTiles | None, layer: Expr) -> Expr:
    """A low-rank product is more blocks of K, for the first slice."""
    return 0 if second is None else opaque(T.if_then_else(layer == 0, second.k_range(0)[1], 0))


def load(
    tiles: CutTiles, second: CutTiles | None, residual: Buffer, block: Block, item: Expr
) -> None:
    corner = dense_loop.announce(block, tiles, item)
    dense_loop.stream(block, tiles, corner, tiles.k_range(corner[0]))
    if second is not None:
        dense_loop.stream(block, second, corner, (0, _second_blocks(second, corner[0])))
    if tiles.variant.residual:
        stream_residual(block, tiles, residual, corner)


def _compute(
    tiles: CutTiles,
    second: CutTiles | None,
    epilogue: tuple[Buffer, Buffer, Expr],
    reader: Reader,
    item: Expr,
) -> None:
    """`epilogue` has the bias, the residual and the scale."""
    sums, k_blocks = dense_loop.alloc_sums(reader.block.build), count_blocks(tiles, item)
    if second is not None:
        k_blocks += _second_blocks(second, tiles.layer_of(item))
    dense_loop.multiply(reader, k_blocks, sums)
    take = partial(copy_part, sums, scale=epilogue[2] if tiles.variant.scaled else None)
    finish(reader, tiles, take, epilogue[:2])


def hopper_gemm(variant: GemmVariant, build: Build) -> Any:
    A, B, Bias, Out, Partials = gemm_signature(variant)
    Residual, Low, Up = addend_types(variant)

    @T.prim_func
    def program(
        a: A, b: B, bias: Bias, residual: Residual, low: Low, up: Up, out: Out,
        partials: Partials, scale: T.float32,
        block_m: T.int32, block_n: T.int32, swapped: T.int32, moves: T.int32,
        a_box: T.int32, b_box: T.int32, a_bytes: T.int32, slot_bytes: T.int32,
        loaded_bytes: T.int32, slots: T.int32, tail_rows: T.int32, tail_columns: T.int32,
        blocks: T.int32, lag: T.int32, band: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        cut = T.meta_var(Cut(
            block_m, block_n, swapped, moves, a_box, b_box, a_bytes, slot_bytes, loaded_bytes,
            slots, tail_rows, tail_columns, blocks, lag, band,
        ))  # fmt: skip
        tiles = CutTiles(variant, (a, b, out, partials), cut, build)
        second = CutTiles(variant, (low, up, out, None), cut, build) if variant.low_rank else None
        epilogue = T.meta_var((bias, residual, scale))
        roles = partial(load, tiles, second, residual), partial(_compute, tiles, second, epilogue)
        dense_loop.run_tiles(
            variant, build, cut, tiles.count, roles, ptx.multiplies(variant, build.widths)
        )
        if tiles.split:
            add_up_slices(variant, partials, bias, out, build.cluster, residual)

    return program
