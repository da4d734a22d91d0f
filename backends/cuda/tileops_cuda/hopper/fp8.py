"""FP8 products on Hopper, dense or grouped, on the tiles of `grouped.py`.

FP8 WGMMAs keep too few bits for a long sum, and scales change with each block of K. So each
block's product is scaled and added in float32, 128 columns at a time. The tensor cores stay busy
only if one consumer does that within the time of the other's product:

- Two warps beside the producer fetch the scales, and post them with the tiles.
- A consumer reads four of them from shared memory, and does nothing else but multiply and add.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda.hopper import grouped, pipeline, product_loop
from tileops_cuda.hopper.grouped import HALF
from tileops_cuda.hopper.pipeline import WARP
from tileops_cuda.hopper.product_loop import BLOCK_M, Stages
from tileops_portable.gemm.groups import SCALE_BLOCK, GroupedTiles, GroupedVariant, Tile, list_tiles
from tileops_portable.gemm.parts import ALIGN, GemmVariant, add_up_slices, slice_of_k
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    in_vectors,
    strided,
    window,
)

_FETCHERS = BLOCK_M // 2
_LOADERS = WARP + _FETCHERS


@dataclass(frozen=True)
class _Block:
    tiles: GroupedTiles
    stages: Stages
    scales: Buffer
    """For each slot, those of `a`'s rows and then of `b`'s two halves."""
    partials: Buffer
    rows: Expr

    def locate(self, item: Expr) -> tuple[Tile, Expr, Expr]:
        """A tile, its first block of K, and how many it has."""
        tile = self.tiles.locate(item, self.rows)
        if self.tiles.variant.offsets:
            return tile, 0, self.tiles.k_blocks
        return tile, *slice_of_k(self.tiles.k_blocks, self.partials.shape[0], tile.layer)


@T.macro
def _fetch_scales(tiles: GroupedTiles, tile: Tile, k: Expr, fetched: Buffer) -> None:
    lane = T.get_thread_binding() - WARP
    apart = T.meta_var(HALF if tiles.variant.gate is None else tiles.b.shape[1] // 2)
    fetched[0] = tiles.scale_of_a(tile.row + lane, k)
    fetched[1] = tiles.scale_of_a(tile.row + _FETCHERS + lane, k)
    fetched[2] = tiles.scale_of_b(tile.group, (tile.column + lane % 2 * apart) // SCALE_BLOCK, k)


@T.macro
def _post_scales(block: _Block, tile: Tile, first: Expr, k_blocks: Expr) -> None:
    tiles, stages = block.tiles, block.stages
    lane = T.get_thread_binding() - WARP
    fetched = T.alloc_local((3,), "float32")
    for k in T.serial(k_blocks):
        _fetch_scales(tiles, tile, first + k, fetched)
        stages.ring.wait_empty(stages.step[0])
        slot = T.meta_var(stages.slot())
        block.scales[slot, lane] = fetched[0]
        block.scales[slot, _FETCHERS + lane] = fetched[1]
        if lane < 2:  # Scales by row wait for the end.
            b_scale = T.Select(tiles.scales_by_row(), T.float32(1), fetched[2])
            block.scales[slot, BLOCK_M + lane] = b_scale
        stages.ring.commit(stages.step[0])
        stages.step[0] += 1


@T.macro
def _load(block: _Block, item: Expr) -> None:
    tile, first, k_blocks = block.locate(item)
    if T.get_thread_binding() < WARP:
        grouped.stream(block.tiles, block.stages, tile, first, k_blocks)
    else:
        _post_scales(block, tile, first, k_blocks)


@T.macro
def _add_half(block: _Block, half: int, part: Buffer, total: Buffer) -> None:
    stages = block.stages
    slot = T.meta_var(stages.slot())
    scales = T.alloc_fragment((BLOCK_M,), "float32")
    b_half = T.meta_var(stages.b[slot, half * HALF : (half + 1) * HALF, :])
    policy = T.GemmWarpPolicy.FullRow
    T.wgmma_gemm(stages.a[slot, :, :], b_half, part, False, True, policy, clear_accum=True)
    for i in T.Parallel(BLOCK_M):
        scales[i] = block.scales[slot, i] * block.scales[slot, BLOCK_M + half]
    pipeline.finish_wgmma(0, part)
    for i, j in T.Parallel(BLOCK_M, HALF):
        total[i, j] += part[i, j] * scales[i]
    pipeline.pin(total)


@T.macro
def _compute(block: _Block, item: Expr) -> None:
    tiles, stages = block.tiles, block.stages
    tile, _, k_blocks = block.locate(item)
    if grouped.has_rows(tile):
        part = T.alloc_fragment((BLOCK_M, HALF), "float32")
        left = T.alloc_fragment((BLOCK_M, HALF), "float32")
        right = T.alloc_fragment((BLOCK_M, HALF), "float32")
        T.clear(left)
        T.clear(right)
        for _ in T.serial(k_blocks):
            stages.ring.wait_full(stages.step[0])
            _add_half(block, 0, part, left)
            _add_half(block, 1, part, right)
            T.sync_warp()
            stages.ring.release(stages.step[0])
            stages.step[0] += 1
        if tiles.variant.gate is None:
            _store(block, tile, left, right)
        else:
            grouped.store_gated(tiles, stages, tile, left, right)
    else:
        grouped.sit_out(stages, k_blocks)


@T.macro
def _store(block: _Block, tile: Tile, left: Buffer, right: Buffer) -> None:
    tiles, dense = block.tiles, block.tiles.variant.offsets is None
    if dense and tiles.scales_by_row():
        T.assume(tile.column >= 0)
        for i, j in T.Parallel(BLOCK_M, HALF):
            left[i, j] *= tiles.scale_of_b(0, tile.column + j, 0)
            right[i, j] *= tiles.scale_of_b(0, tile.column + HALF + j, 0)
    if dense and block.partials.shape[0] > 1:
        for values, skip in ((left, 0), (right, HALF)):
            column = T.meta_var(tile.column + skip)
            T.copy(values, window(block.partials, tile.layer, tile.row, column, (BLOCK_M, HALF)))
    else:
        grouped.store(tiles, block.stages, tile, left)
        grouped.store(tiles, block.stages, tile, right, HALF)


def hopper_gemm_fp8(variant: GroupedVariant, stage_count: int) -> Any:
    A, B, Offsets, Out, AScale, BScale, Listing = variant.signature()
    Partials = strided("partials", (None, None, in_vectors("partials_width", ALIGN)), "float32")
    tile = BLOCK_M, HALF if variant.gate else 2 * HALF, SCALE_BLOCK
    dtypes = variant.dtype, variant.out_dtype

    @T.prim_func
    def program(
        a: A, b: B, offsets: Offsets, out: Out, a_scale: AScale, b_scale: BScale,
        listing: Listing, partials: Partials, blocks: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, **variant.pass_configs()})
        tiles = GroupedTiles(variant, (a, b, out, a_scale, b_scale, listing), tile)
        if variant.offsets is not None:
            list_tiles(offsets, listing, out, BLOCK_M)
        with T.Kernel(blocks, threads=pipeline.THREADS, prelude=pipeline.PRELUDE) as first:
            assume_aligned(out, partials)
            shapes = (BLOCK_M, SCALE_BLOCK), (2 * HALF, SCALE_BLOCK)
            stages = product_loop.alloc_stages(stage_count, shapes, dtypes, _LOADERS)
            # Static, so that it fits beside the barriers, below the tiles' alignment.
            scales = T.alloc_shared((stage_count, BLOCK_M + 2), "float32", scope="shared")
            block = _Block(tiles, stages, scales, partials, tiles.rows())
            product_loop.take_turns(
                (first, partials.shape[0] * block.rows * tiles.columns, blocks),
                partial(_load, block),
                partial(_compute, block),
                _LOADERS,
                loader_registers=56,
            )
        if variant.offsets is None and partials.shape[0] > 1:
            add_up_slices(
                GemmVariant(*dtypes, False, True, False, False, None), partials, None, out
            )

    return program
