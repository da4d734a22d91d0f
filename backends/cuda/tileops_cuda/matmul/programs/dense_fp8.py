"""The dense FP8 product on Hopper, on `dense_loop.py`'s tiles.

FP8 WGMMAs keep too few bits for a long sum, and scales change with each block of K. So each
block's product is scaled and added in float32, by one consumer while the other multiplies.

A tile's columns lie in at most two blocks of scales. Two warps beside the loaders post the
products of those with the scales of `a`, for a batch of blocks of K at a time.
"""

import math
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.programs import dense_loop
from tileops_cuda.matmul.programs.dense_block import (
    Block,
    Cut,
    CutTiles,
    Reader,
    advance,
    count_blocks,
)
from tileops_cuda.matmul.programs.dense_epilogue import copy_part, finish
from tileops_cuda.matmul.programs.dense_loop import rolled
from tileops_cuda.matmul.tiles import MOST_SLOTS, Build
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.grouped import SCALE_BLOCK, GroupedVariant
from tileops_portable.matmul.programs.groups import GroupedTiles, grouped_signature
from tileops_portable.matmul.programs.parts import add_up_slices, gemm_signature

_BATCH = 8  # Blocks of K whose scales are fetched together.
_STRIP = 16  # The rows of a consumer's warp, whose scales one thread fetches.

_PITCH = 8 * 128 + 16  # Bytes for the scales of one block of K, padded against bank conflicts.
_PAIR = 2  # Blocks of K come in pairs.
_NARROW = 80  # Up to this width, there are registers for a pair's products at once.

_FETCH = """
// A dimension of size 1 serves every index. Sixteen addresses would not fit in these warps'
// registers, so it walks one pointer.
__device__ __forceinline__ void fetch_strip(
    float* to, const void* scales, long long at, long long stride, int more) {
  const float* from = (const float*)scales + at;
#pragma unroll
  for (int i = 0; i < 16; ++i)
    asm volatile("{ .reg .pred p; ld.global.L2::128B.f32 %0, [%1];"
      "setp.gt.s32 p, %3, %4; @p add.s64 %1, %1, %2; }"
      : "=f"(to[i]), "+l"(from) : "l"(4 * stride), "r"(more), "r"(i));
}
"""
_MULTIPLY = """
__device__ __forceinline__ void multiply_WIDTH(float* d, int tall, int wide) {
#pragma unroll
  for (int k = 0; k < 4; ++k)
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %@2, 0;"
      "wgmma.mma_async.sync.aligned.m64nWIDTHk32.f32.e4m3.e4m3 {@REGISTERS}, %@0, %@1, p, 1, 1; }"
      : @OPERANDS
      : "l"(describe_operand(tall, 0, k)), "l"(describe_operand(wide, 0, k)), "r"(k));
}
"""


def _batch(block: Block) -> tuple[Expr, Expr, Expr]:
    """The address of this thread's batch of scales, the index of its barriers, and its lap."""
    count = block.own[1]
    return block.spare + count % 2 * (_BATCH * _PITCH), MOST_SLOTS + count % 2, count // 2 % 2


def _strip_of(scales: Buffer, row: Expr, k: Expr) -> tuple[Expr, ...]:
    """The tensor, the index of the first scale, the stride, and how many rows follow that one."""
    last, stride = scales.shape[0] - 1, scales.strides[0]
    return (
        scales.data,
        T.min(row, last) * stride + T.min(k, scales.shape[1] - 1),
        stride,
        last - row,
    )


def _scale_of_b(scales: Buffer, row: Expr, k: Expr) -> Expr:
    at = T.min(row, scales.shape[1] - 1) * scales.strides[1] + T.min(k, scales.shape[2] - 1)
    return T.call_extern("float32", "entry", scales.data, at)


def _load(tiles: CutTiles, block: Block, item: Expr) -> None:
    corner = dense_loop.announce(block, tiles, item)
    first, pairs = tiles.k_range(corner[0])
    dense_loop.stream(block, tiles, corner, (_PAIR * first, _PAIR * pairs))


@T.macro
def _post_scales(tiles: CutTiles, scales: GroupedTiles, block: Block, item: Expr) -> None:
    """Neighbouring lanes fetch for neighbouring blocks of K, whose scales share a line of cache."""
    layer, top, column = tiles.locate(item)
    first, pairs = tiles.k_range(layer)
    thread = T.get_thread_binding() - 2 * WARP
    skipped, own = thread // _BATCH * _STRIP, thread % _BATCH
    fetched, factors = T.alloc_local((_STRIP,), "float32"), T.alloc_local((2,), "float32")
    for batch in rolled(opaque(T.ceildiv(_PAIR * pairs, _BATCH))):
        address, barriers, lap = _batch(block)
        k = opaque(_PAIR * first + batch * _BATCH + own)
        for i in T.unroll(2):
            factors[i] = _scale_of_b(scales.b_scale, column // SCALE_BLOCK + i, k)
        ptx.call("fetch_strip", fetched.data, *_strip_of(scales.a_scale, top + skipped, k))
        ptx.call("await_lap", block.empty(barriers), lap ^ 1)
        for i in T.unroll(2):  # Scales by row of `b` wait for the end.
            factors[i] = T.Select(scales.scales_by_row(), T.float32(1), factors[i])
        for i in T.unroll(_STRIP // 2):
            to = address + own * _PITCH + 8 * skipped + 16 * i
            ptx.call("store_vector", to, *_vector(fetched, i, factors))
        T.sync_warp()
        ptx.call("arrive_if<0>", thread % WARP == 0, block.full(barriers))
        block.own[1] += 1


def _vector(fetched: Buffer, row: Expr, factors: Buffer) -> list[Expr]:
    """For the two rows that one thread of a consumer has, in each block of columns."""
    products = (fetched[row + 8 * i] * factors[j] for j in (0, 1) for i in (0, 1))
    return [T.reinterpret(product, "int32") for product in products]


@T.macro
def _start(reader: Reader, part: Buffer, width: int) -> None:
    reader.block.wait_full()
    T.warpgroup_fence_operand(part, num_regs=width // 2)
    T.warpgroup_arrive()
    ptx.call(f"multiply_{width}", part.data, *reader.operands())
    T.warpgroup_commit_batch()


@T.macro
def _add(
    reader: Reader, slot: Expr, posted: tuple[Expr, Expr], part: Buffer, sums: Buffer, later: int
) -> None:
    """Scale a product once only so many `later` ones still run. `posted` is the address of its
    scales, and how many of its columns have the first two."""
    width = T.meta_var(2 * int(part.shape[0]))
    scales = T.alloc_local((4,), "float32")
    ptx.call("load_vector", scales.data, posted[0])
    T.wait_wgmma(later)
    T.warpgroup_fence_operand(part, num_regs=width // 2)
    reader.free(slot)
    run = T.meta_var(math.gcd(width, SCALE_BLOCK))
    for start in tuple(range(0, width, run)):
        for i in T.unroll(2 if start else 0):
            scales[i] = T.Select(start < posted[1], scales[i], scales[2 + i])
        for i in T.unroll(start // 2, (start + run) // 2):
            sums[i] += part[i] * scales[i // 2 % 2]


@T.macro
def _multiply(reader: Reader, k_blocks: Expr, sums: Buffer, width: int) -> None:
    block, at_once = reader.block, T.meta_var(_PAIR if width <= _NARROW else 1)
    part = T.alloc_local((width // 2,), "float32")
    second = T.alloc_local((width // 2,), "float32")
    T.clear(part)  # Or ptxas would keep it from one tile to the next.
    if at_once > 1:
        T.clear(second)
    own = opaque((T.get_thread_binding() - WARPGROUP) // 4 * 16)
    block.wait_full()
    boundary = opaque(SCALE_BLOCK - dense_loop.announced(block)[2] % SCALE_BLOCK)
    for batch in rolled(opaque(T.ceildiv(k_blocks, _BATCH))):
        address, barriers, lap = _batch(block)
        ptx.call("await_lap", block.full(barriers), lap)
        for step in rolled(opaque(T.min(k_blocks - batch * _BATCH, _BATCH) // at_once)):
            posted, slot = address + step * (at_once * _PITCH) + own, opaque(block.place[0])
            _start(reader, part, width)
            advance(block)
            if at_once > 1:
                _start(reader, second, width)
            _add(reader, slot, (posted, boundary), part, sums, at_once - 1)
            if at_once > 1:
                _add(reader, block.place[0], (posted + _PITCH, boundary), second, sums, 0)
                advance(block)
        T.sync_warp()
        ptx.call("arrive_if<0>", T.get_thread_binding() % WARP == 0, block.empty(barriers))
        block.own[1] += 1


@T.macro
def _compute(tiles: CutTiles, scales: GroupedTiles, reader: Reader, item: Expr) -> None:
    block, sums = reader.block, dense_loop.alloc_sums(reader.block.build)
    T.clear(sums)
    dense_loop.multiply(reader, _PAIR * count_blocks(tiles, item), sums, _multiply)
    if scales.scales_by_row():
        own = opaque(dense_loop.announced(block)[2] + T.get_thread_binding() % 4 * 2)
        for i in T.unroll(sums.shape[0]):
            sums[i] *= _scale_of_b(scales.b_scale, own + i // 4 * 8 + i % 2, 0)
    finish(reader, tiles, partial(copy_part, sums))


def hopper_gemm_fp8(variant: GroupedVariant, build: Build) -> Any:
    A, B, _, Out, AScale, BScale, _ = grouped_signature(variant)
    dense = GemmVariant(variant.dtype, variant.out_dtype, overlap=True)
    Partials = gemm_signature(dense)[-1]
    prelude = _FETCH + ptx.for_each_width(_MULTIPLY, build.widths, variant.dtype)

    @T.prim_func
    def program(
        a: A, b: B, out: Out, a_scale: AScale, b_scale: BScale, partials: Partials,
        block_m: T.int32, block_n: T.int32, swapped: T.int32, moves: T.int32,
        a_box: T.int32, b_box: T.int32, a_bytes: T.int32, slot_bytes: T.int32,
        loaded_bytes: T.int32, slots: T.int32, tail_rows: T.int32, tail_columns: T.int32,
        blocks: T.int32, lag: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        cut = T.meta_var(Cut(
            block_m, block_n, swapped, moves, a_box, b_box, a_bytes, slot_bytes, loaded_bytes,
            slots, tail_rows, tail_columns, blocks, lag,
        ))  # fmt: skip
        tiles = CutTiles(dense, (a, b, out, partials), cut, build, panels=_PAIR)
        scales = GroupedTiles(variant, (a, b, out, a_scale, b_scale, None), (1, 1, SCALE_BLOCK))
        others = (partial(role, tiles, scales) for role in (_compute, _post_scales))
        roles = T.meta_var((partial(_load, tiles), *others))
        dense_loop.run_tiles(dense, build, cut, tiles.count, roles, prelude)
        if tiles.split:
            add_up_slices(dense, partials, None, out, build.cluster)

    return program
