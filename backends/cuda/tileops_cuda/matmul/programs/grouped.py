"""Grouped products on Hopper. `product_loop.py` has the schedule.

A consumer whose 64 rows are all past its group's end sits the tile out, and leaves the tensor
cores to the other.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.matmul.grouped import HALF
from tileops_cuda.matmul.programs import product_loop
from tileops_cuda.matmul.programs.product_loop import Stages
from tileops_cuda.matmul.tiles import BLOCK_K, BLOCK_M
from tileops_portable.activations import activate
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque
from tileops_portable.matmul.grouped import GroupedVariant
from tileops_portable.matmul.programs.groups import (
    GroupedTiles,
    Tile,
    grouped_passes,
    grouped_signature,
    list_tiles,
)


def stream(tiles: GroupedTiles, stages: Stages, tile: Tile) -> None:
    halves = range(2 if tiles.variant.gate else 1)
    b_tiles = (lambda k, half=half: tiles.b_tile(tile, k, half) for half in halves)
    product_loop.stream(stages, tiles.k_blocks, partial(tiles.a_tile, tile), *b_tiles)


def _load(tiles: GroupedTiles, stages: Stages, rows: Expr, item: Expr) -> None:
    stream(tiles, stages, tiles.locate(item, rows))


def has_rows(tile: Tile) -> Expr:
    """Whether any of this consumer's rows are the group's."""
    return opaque(pipeline.uniform(tile.end - tile.row) - 64 * pipeline.consumer_index()) > 0


@T.macro
def sit_out(stages: Stages, k_blocks: Expr) -> None:
    for _ in T.serial(k_blocks):
        stages.ring.wait_full(stages.step[0])
        stages.ring.release(stages.step[0])
        stages.step[0] += 1


def store(tiles: GroupedTiles, stages: Stages, tile: Tile, values: Buffer, skip: int = 0) -> None:
    corner, columns = (0, tile.row, tile.column + skip), HALF if tiles.variant.gate else None
    product_loop.store(stages, values, tiles.out, corner, tile.end, columns)


@T.macro
def store_gated(tiles: GroupedTiles, stages: Stages, tile: Tile, gate: Buffer, up: Buffer) -> None:
    for i, j in T.Parallel(BLOCK_M, HALF):
        gate[i, j] = activate(gate[i, j], tiles.variant.gate) * up[i, j]
    store(tiles, stages, tile, gate)


@T.macro
def _compute(tiles: GroupedTiles, stages: Stages, rows: Expr, item: Expr) -> None:
    tile = tiles.locate(item, rows)
    if has_rows(tile):
        product = T.alloc_fragment((BLOCK_M, 2 * HALF), "float32")
        product_loop.multiply(stages, tiles.k_blocks, product, trans_b=tiles.variant.trans_b)
        if tiles.variant.gate is None:
            store(tiles, stages, tile, product)
        else:
            up = T.alloc_fragment((BLOCK_M, HALF), "float32")
            T.copy(product[:, HALF:], up)
            store_gated(tiles, stages, tile, product, up)
    else:
        sit_out(stages, tiles.k_blocks)


def hopper_grouped_gemm(variant: GroupedVariant, stage_count: int) -> Any:
    A, B, Offsets, Out, AScale, BScale, Listing = grouped_signature(variant)
    tile = BLOCK_M, HALF if variant.gate else 2 * HALF, BLOCK_K

    @T.prim_func
    def program(
        a: A, b: B, offsets: Offsets, out: Out,
        a_scale: AScale, b_scale: BScale, listing: Listing, blocks: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, **grouped_passes(variant)})
        tiles = GroupedTiles(variant, (a, b, out, a_scale, b_scale, listing), tile)
        list_tiles(offsets, listing, out, BLOCK_M)
        with T.Kernel(blocks, threads=pipeline.THREADS, prelude=pipeline.PRELUDE) as block:
            assume_aligned(out)
            shapes = (BLOCK_M, BLOCK_K), tiles.b_shape(2 * HALF)
            stages = product_loop.alloc_stages(stage_count, shapes, (variant.dtype,) * 2)
            rows = tiles.rows()
            product_loop.take_turns(
                (block, rows * tiles.columns, blocks),
                partial(_load, tiles, stages, rows),
                partial(_compute, tiles, stages, rows),
            )

    return program
