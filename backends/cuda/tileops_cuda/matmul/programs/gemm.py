"""GEMM on Hopper. `product_loop.py` has the schedule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARPGROUP
from tileops_cuda.matmul.programs import product_loop
from tileops_cuda.matmul.programs.product_loop import Stages
from tileops_cuda.matmul.tiles import BLOCK_K, Tile
from tileops_portable import overlap
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque, window
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import (
    GemmTiles,
    add_residual,
    add_up_slices,
    addend_types,
    apply_epilogue,
    apply_scale,
    gemm_signature,
)


@T.macro
def _in_registers(compute: Callable[..., None], stages: Stages, shape: Tile, item: Expr) -> None:
    product = T.alloc_fragment(shape, "float32")
    compute(stages, product, item)


@T.macro
def run_tiles(
    tiles: GemmTiles,
    stage_count: int,
    work: tuple[Expr, Expr],
    load: Callable[[Stages, Expr], None],
    compute: Callable[[Stages, Buffer, Expr], None],
    weights: int = 1,
) -> None:
    """The launch, for so many blocks and items. So many `weights` share a tile of `b`."""
    variant, (blocks, items) = T.meta_var(tiles.variant), work
    rows, columns = T.meta_var(tiles.shape)
    threads = T.meta_var(WARPGROUP * (1 + rows // 64))
    with T.Kernel(blocks, threads=threads, prelude=pipeline.PRELUDE + overlap.PRELUDE) as block:
        shapes = T.meta_var((tiles.a_shape(rows), tiles.b_shape(weights * columns)))
        dtypes = T.meta_var((variant.dtype, variant.out_dtype))
        stages = product_loop.alloc_stages(stage_count, shapes, dtypes, tile=tiles.shape)
        overlap.pass_through(variant.overlap)
        product_loop.take_turns(
            (block, items, blocks),
            partial(load, stages),
            partial(_in_registers, compute, stages, (rows, weights * columns)),
            consumers=rows // 64,
        )


def _second_blocks(second: GemmTiles | None, layer: Expr) -> Expr:
    """A low-rank product is more blocks of K, for the first slice."""
    return 0 if second is None else opaque(T.if_then_else(layer == 0, second.k_range(0)[1], 0))


def load(tiles: GemmTiles, second: GemmTiles | None, stages: Stages, item: Expr) -> None:
    layer, row, column = tiles.locate(item)

    def stream(source: GemmTiles, first: Expr, k_blocks: Expr) -> None:
        product_loop.stream(
            stages,
            k_blocks,
            lambda k: source.a_tile(layer, row, first + k, tiles.shape[0]),
            lambda k: source.b_tile(layer, column, first + k, tiles.shape[1]),
        )

    stream(tiles, *tiles.k_range(layer))
    if second is not None:
        stream(second, 0, _second_blocks(second, layer))


@T.macro
def _prefetch_tile(residual: Buffer, row: Expr, column: Expr, shape: Tile) -> None:
    """A consumer's thread for each row, so that the epilogue finds it in L2."""
    mine, size = row + T.get_thread_binding() - WARPGROUP, T.meta_var(residual.dtype.bytes)
    if mine < T.min(row + shape[0], residual.shape[0]):
        at, count = (mine * residual.strides[0] + column) * size, residual.shape[1] - column
        T.call_extern("handle", "prefetch_bytes", residual.data, at, T.min(count, shape[1]) * size)


@T.macro
def compute(
    tiles: GemmTiles,
    second: GemmTiles | None,
    epilogue: tuple[Buffer, Buffer, Expr],
    stages: Stages,
    product: Buffer,
    item: Expr,
) -> None:
    """`epilogue` has the bias, the residual and the scale."""
    variant = T.meta_var(tiles.variant)
    layer, row, column = tiles.locate(item)
    k_blocks = tiles.k_range(layer)[1] + _second_blocks(second, layer)
    if variant.residual and not variant.batched:
        _prefetch_tile(epilogue[1], row, column, tiles.shape)
    product_loop.multiply(stages, k_blocks, product, variant.trans_a, variant.trans_b)
    apply_scale(variant, product, epilogue[2])
    if tiles.split:
        assume_aligned(tiles.partials)
        T.copy(product, window(tiles.partials, layer, row, column, tiles.shape))
    else:
        apply_epilogue(variant, product, epilogue[0], column)
        if variant.residual:
            add_residual(product, epilogue[1], (layer, row, column))
        product_loop.store(stages, product, tiles.out, (layer, row, column))


def hopper_gemm(variant: GemmVariant, tile: Tile, stage_count: int) -> Any:
    A, B, Bias, Out, Partials = gemm_signature(variant)
    Residual, Low, Up = addend_types(variant)
    box = (*tile, BLOCK_K)

    @T.prim_func
    def program(
        a: A,
        b: B,
        bias: Bias,
        residual: Residual,
        low: Low,
        up: Up,
        out: Out,
        partials: Partials,
        scale: T.float32,
        blocks: T.int32,
    ) -> None:
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        tiles = GemmTiles(variant, (a, b, out, partials), box)
        second = GemmTiles(variant, (low, up, out, None), box) if variant.low_rank else None
        epilogue = T.meta_var((bias, residual, scale))
        roles = partial(load, tiles, second), partial(compute, tiles, second, epilogue)
        run_tiles(tiles, stage_count, (blocks, tiles.count), *roles)
        if tiles.split:
            add_up_slices(variant, partials, bias, out, residual=residual)

    return program
