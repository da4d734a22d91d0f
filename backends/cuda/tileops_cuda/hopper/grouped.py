"""Grouped and FP8 products on Hopper. `product_loop.py` has the schedule.

A consumer whose 64 rows are all past its group's end sits the tile out, and leaves the tensor
cores to the other. FP8 WGMMAs keep too few bits for a long sum, and scales change with each block
of K. So each block's product is scaled and added in float32, 128 columns at a time; while one
consumer adds, the other multiplies.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda.hopper import pipeline, product_loop
from tileops_cuda.hopper.product_loop import BLOCK_K, BLOCK_M, Stages
from tileops_portable.activations import activate
from tileops_portable.gemm.groups import SCALE_BLOCK, GroupedTiles, GroupedVariant, Tile, list_tiles
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque

HALF = 128


def _load(tiles: GroupedTiles, stages: Stages, rows: Expr, item: Expr) -> None:
    tile = tiles.locate(item, rows)
    halves = range(2 if tiles.variant.gate else 1)
    b_tiles = (partial(tiles.b_tile, tile, half=half) for half in halves)
    product_loop.stream(stages, tiles.k_blocks, partial(tiles.a_tile, tile), *b_tiles)


@T.macro
def _compute(tiles: GroupedTiles, stages: Stages, rows: Expr, item: Expr) -> None:
    tile = tiles.locate(item, rows)
    work = T.meta_var(_scaled_product if tiles.variant.scaled else _product)
    if opaque(pipeline.uniform(tile.end - tile.row) - 64 * pipeline.consumer_index()) > 0:
        work(tiles, stages, tile)
    else:
        for _ in T.serial(tiles.k_blocks):
            stages.ring.wait_full(stages.step[0])
            stages.ring.release(stages.step[0])
            stages.step[0] += 1


def _store(tiles: GroupedTiles, stages: Stages, tile: Tile, values: Buffer, skip: int = 0) -> None:
    end = tile.end if tiles.variant.offsets else None
    corner, columns = (0, tile.row, tile.column + skip), HALF if tiles.variant.gate else None
    product_loop.store(stages, values, tiles.out, corner, end, columns)


@T.macro
def _store_gated(tiles: GroupedTiles, stages: Stages, tile: Tile, gate: Buffer, up: Buffer) -> None:
    for i, j in T.Parallel(BLOCK_M, HALF):
        gate[i, j] = activate(gate[i, j], tiles.variant.gate) * up[i, j]
    _store(tiles, stages, tile, gate)


@T.macro
def _product(tiles: GroupedTiles, stages: Stages, tile: Tile) -> None:
    product = T.alloc_fragment((BLOCK_M, 2 * HALF), "float32")
    product_loop.multiply(stages, tiles.k_blocks, product, trans_b=tiles.variant.trans_b)
    if tiles.variant.gate is None:
        _store(tiles, stages, tile, product)
    else:
        up = T.alloc_fragment((BLOCK_M, HALF), "float32")
        T.copy(product[:, HALF:], up)
        _store_gated(tiles, stages, tile, product, up)


def _b_row(tiles: GroupedTiles, tile: Tile, half: int) -> Expr:
    return tiles.b_row(tile, half) if tiles.variant.gate else tile.column + half * HALF


@T.macro
def _read_scales(tiles: GroupedTiles, tile: Tile, k: Expr, rows: Buffer, halves: Buffer) -> None:
    for i in T.Parallel(BLOCK_M):
        rows[i] = tiles.scale_of_a(tile.row + i, k)
    for half in (0, 1):
        halves[half] = tiles.scale_of_b(tile.group, _b_row(tiles, tile, half) // SCALE_BLOCK, k)


@T.macro
def _scaled_product(tiles: GroupedTiles, stages: Stages, tile: Tile) -> None:
    part = T.alloc_fragment((BLOCK_M, HALF), "float32")
    left = T.alloc_fragment((BLOCK_M, HALF), "float32")
    right = T.alloc_fragment((BLOCK_M, HALF), "float32")
    a_scales = T.alloc_fragment((BLOCK_M,), "float32")
    b_scales = T.alloc_local((2,), "float32")
    scales = T.alloc_fragment((BLOCK_M,), "float32")
    for index in (tile.row, tile.column, *[tile.group] * bool(tiles.variant.offsets)):
        T.assume(index >= 0)
    _read_scales(tiles, tile, 0, a_scales, b_scales)
    T.clear(left)
    T.clear(right)
    for k in T.serial(tiles.k_blocks):
        stages.ring.wait_full(stages.step[0])
        slot = T.meta_var(stages.slot())
        for half in (0, 1):
            b_half = T.meta_var(stages.b[slot, half * HALF : (half + 1) * HALF, :])
            policy = T.GemmWarpPolicy.FullRow
            T.wgmma_gemm(stages.a[slot, :, :], b_half, part, False, True, policy, clear_accum=True)
            b_scale = T.Select(tiles.scales_by_row(), T.float32(1), b_scales[half])
            for i in T.Parallel(BLOCK_M):
                scales[i] = a_scales[i] * b_scale
            if half == 1:  # The next block's scales arrive behind this product.
                _read_scales(tiles, tile, k + 1, a_scales, b_scales)
            pipeline.finish_wgmma(0, part)
            if half == 1:
                stages.ring.release(stages.step[0])
            _add_scaled(right if half == 1 else left, part, scales)
        stages.step[0] += 1

    if tiles.variant.gate is not None:
        _store_gated(tiles, stages, tile, left, right)
    else:
        if tiles.scales_by_row():
            for i, j in T.Parallel(BLOCK_M, HALF):
                left[i, j] *= tiles.scale_of_b(tile.group, tile.column + j, 0)
                right[i, j] *= tiles.scale_of_b(tile.group, tile.column + HALF + j, 0)
        _store(tiles, stages, tile, left)
        _store(tiles, stages, tile, right, HALF)


@T.macro
def _add_scaled(total: Buffer, part: Buffer, scales: Buffer) -> None:
    for i, j in T.Parallel(BLOCK_M, HALF):
        total[i, j] += part[i, j] * scales[i]
    pipeline.pin(total)


def hopper_grouped_gemm(variant: GroupedVariant, stage_count: int) -> Any:
    A, B, Offsets, Out, AScale, BScale, Listing = variant.signature()
    tile = BLOCK_M, HALF if variant.gate else 2 * HALF, SCALE_BLOCK if variant.scaled else BLOCK_K

    @T.prim_func
    def program(
        a: A, b: B, offsets: Offsets, out: Out,
        a_scale: AScale, b_scale: BScale, listing: Listing, blocks: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, **variant.pass_configs()})
        tiles = GroupedTiles(variant, (a, b, out, a_scale, b_scale, listing), tile)
        if variant.offsets is not None:
            list_tiles(offsets, listing, out, BLOCK_M)
        with T.Kernel(blocks, threads=pipeline.THREADS, prelude=pipeline.PRELUDE) as block:
            assume_aligned(out)
            shapes = (BLOCK_M, tile[2]), tiles.b_shape(2 * HALF)
            dtypes = variant.dtype, variant.out_dtype
            stages = product_loop.alloc_stages(stage_count, shapes, dtypes)
            rows = tiles.rows()
            product_loop.take_turns(
                (block, rows * tiles.columns, blocks),
                partial(_load, tiles, stages, rows),
                partial(_compute, tiles, stages, rows),
            )

    return program
