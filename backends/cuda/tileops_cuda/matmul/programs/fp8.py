"""Grouped FP8 products on Hopper, on the tiles of `grouped.py`.

FP8 WGMMAs keep too few bits for a long sum, and scales change with each block of K. So each
block's product is scaled and added in float32, 128 columns at a time. The tensor cores stay busy
only if one consumer does that within the time of the other's product:

- Two warps beside the producer fetch the scales, and post them with the tiles.
- A consumer reads its rows of `a` into registers once for both halves of `b`, and waits for the
  next block while its last product runs. Between products it only multiplies and adds.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP
from tileops_cuda.matmul.grouped import HALF
from tileops_cuda.matmul.programs import grouped, product_loop
from tileops_cuda.matmul.programs.fp8_instructions import FP8_PRELUDE
from tileops_cuda.matmul.programs.product_loop import Stages
from tileops_cuda.matmul.tiles import BLOCK_M
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    opaque,
)
from tileops_portable.matmul.grouped import SCALE_BLOCK, GroupedVariant
from tileops_portable.matmul.programs.groups import (
    GroupedTiles,
    Tile,
    grouped_passes,
    grouped_signature,
    list_tiles,
)

_FETCHERS = BLOCK_M // 2
_LOADERS = WARP + _FETCHERS
_BATCH = 4  # Blocks of K whose scales are fetched together.
_LANE_ROWS = BLOCK_M * _BATCH // _FETCHERS


@dataclass(frozen=True)
class _Block:
    tiles: GroupedTiles
    stages: Stages
    scales: Buffer
    """For each slot, those of `a`'s rows and then of `b`'s two halves."""
    rows: Expr
    """How many rows of tiles there are."""


@T.macro
def _post_scales(block: _Block, tile: Tile) -> None:
    """Neighbouring lanes fetch for neighbouring blocks of K, whose scales share a line of cache."""
    tiles, stages, k_blocks = block.tiles, block.stages, block.tiles.k_blocks
    lane = T.get_thread_binding() - WARP
    group, own_turn = lane // _BATCH, lane % _BATCH
    apart = T.meta_var(HALF if tiles.variant.gate is None else tiles.b.shape[1] // 2)
    a_scales = T.alloc_local((_LANE_ROWS,), "float32")
    b_scale = T.alloc_local((1,), "float32")
    for batch in T.serial(T.ceildiv(k_blocks, _BATCH)):
        k = opaque(batch * _BATCH + own_turn)
        row = opaque(tile.row + group * _LANE_ROWS)
        b_block = opaque((tile.column + group % 2 * apart) // SCALE_BLOCK)
        for index in (k, row, b_block):
            T.assume(index >= 0)
        for i in T.unroll(_LANE_ROWS):
            a_scales[i] = tiles.scale_of_a(row + i, k)
        b_scale[0] = tiles.scale_of_b(tile.group, b_block, k)
        for turn in T.serial(T.min(_BATCH, k_blocks - batch * _BATCH)):
            stages.ring.wait_empty(stages.step[0])
            slot = T.meta_var(stages.slot())
            if turn == own_turn:
                for i in T.vectorized(_LANE_ROWS):
                    block.scales[slot, group * _LANE_ROWS + i] = a_scales[i]
                if group < 2:
                    block.scales[slot, BLOCK_M + group] = b_scale[0]
            stages.ring.commit(stages.step[0])
            stages.step[0] += 1


@T.macro
def _load(block: _Block, item: Expr) -> None:
    tile = block.tiles.locate(item, block.rows)
    if T.get_thread_binding() < WARP:
        grouped.stream(block.tiles, block.stages, tile)
    else:
        _post_scales(block, tile)


@T.macro
def _alloc_sums() -> Buffer:
    """Laid out as a WGMMA leaves them."""
    sums = T.alloc_fragment((BLOCK_M, HALF), "float32")
    layout = T.Fragment(
        sums.shape,
        forward_thread_fn=lambda i, j: i // 16 * WARP + i % 8 * 4 + j % 8 // 2,
        forward_index_fn=lambda i, j: j // 8 * 4 + i % 16 // 8 * 2 + j % 2,
    )
    for i, j in T.Parallel(BLOCK_M, HALF, loop_layout=layout):
        sums[i, j] = 0
    return sums


@T.macro
def _load_rows(stages: Stages, start: Expr, rows: Buffer) -> None:
    address = start + stages.slot() * (BLOCK_M * SCALE_BLOCK)
    T.call_extern("handle", "load_rows", rows.access_ptr("w"), address)


@T.macro
def _start_half(
    block: _Block, half: int, rows: Buffer, b: Expr, part: Buffer, scales: Buffer
) -> None:
    """Start a product, and read its scales meanwhile. `b` is an address in units of 16 bytes."""
    slot = T.meta_var(block.stages.slot())
    address = b + (slot * 2 + half) * (HALF * SCALE_BLOCK // 16)
    pipeline.pin(part)
    T.warpgroup_arrive()
    T.call_extern("handle", "multiply_rows", part.data, rows.access_ptr("r"), address)
    T.warpgroup_commit_batch()
    for i in T.Parallel(BLOCK_M):
        scales[i] = block.scales[slot, i] * block.scales[slot, BLOCK_M + half]


@T.macro
def _add(part: Buffer, scales: Buffer, total: Buffer) -> None:
    for i, j in T.Parallel(BLOCK_M, HALF):
        total[i, j] += part[i, j] * scales[i]
    pipeline.pin(total)


@T.macro
def _multiply(block: _Block, k_blocks: Expr, left: Buffer, right: Buffer) -> None:
    stages = block.stages
    a = T.call_extern("int32", "lane_address", stages.a.access_ptr("r"))
    b = opaque(T.call_extern("int32", "shared_address", stages.b.access_ptr("r")) >> 4 & 0x3FFF)
    rows = T.alloc_local((SCALE_BLOCK // 8,), "int32")
    part = _alloc_sums()
    scales = T.alloc_fragment((BLOCK_M,), "float32")
    stages.ring.wait_full(stages.step[0])
    _load_rows(stages, a, rows)
    for k in T.serial(k_blocks):
        _start_half(block, 0, rows, b, part, scales)
        pipeline.finish_wgmma(0, part)
        _add(part, scales, left)
        _start_half(block, 1, rows, b, part, scales)
        if k + 1 < k_blocks:
            stages.ring.wait_full(stages.step[0] + 1)
        pipeline.finish_wgmma(0, part)
        stages.step[0] += 1
        _load_rows(stages, a, rows)  # After the last block, what it reads is never used.
        T.sync_warp()
        stages.ring.release(stages.step[0] - 1)
        _add(part, scales, right)


@T.macro
def _compute(block: _Block, item: Expr) -> None:
    tiles, stages = block.tiles, block.stages
    tile, k_blocks = tiles.locate(item, block.rows), tiles.k_blocks
    if grouped.has_rows(tile):
        left, right = _alloc_sums(), _alloc_sums()
        _multiply(block, k_blocks, left, right)
        if tiles.variant.gate is None:
            grouped.store(tiles, stages, tile, left)
            grouped.store(tiles, stages, tile, right, HALF)
        else:
            grouped.store_gated(tiles, stages, tile, left, right)
    else:
        grouped.sit_out(stages, k_blocks)


def hopper_grouped_gemm_fp8(variant: GroupedVariant, stage_count: int) -> Any:
    A, B, Offsets, Out, AScale, BScale, Listing = grouped_signature(variant)
    tile = BLOCK_M, HALF if variant.gate else 2 * HALF, SCALE_BLOCK
    dtypes = variant.dtype, variant.out_dtype

    @T.prim_func
    def program(
        a: A, b: B, offsets: Offsets, out: Out,
        a_scale: AScale, b_scale: BScale, listing: Listing, blocks: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, **grouped_passes(variant)})
        tiles = GroupedTiles(variant, (a, b, out, a_scale, b_scale, listing), tile)
        list_tiles(offsets, listing, out, BLOCK_M)
        with T.Kernel(
            blocks, threads=pipeline.THREADS, prelude=pipeline.PRELUDE + FP8_PRELUDE
        ) as first:
            assume_aligned(out)
            shapes = (BLOCK_M, SCALE_BLOCK), (2 * HALF, SCALE_BLOCK)
            stages = product_loop.alloc_stages(stage_count, shapes, dtypes, _LOADERS)
            T.annotate_layout({x: make_swizzled_layout(x) for x in (stages.a, stages.b)})
            # Static, so that it fits beside the barriers, below the tiles' alignment.
            scales = T.alloc_shared((stage_count, BLOCK_M + 4), "float32", scope="shared")
            block = _Block(tiles, stages, scales, tiles.rows())
            product_loop.take_turns(
                (first, block.rows * tiles.columns, blocks),
                partial(_load, block),
                partial(_compute, block),
                _LOADERS,
                loader_registers=56,
            )

    return program
