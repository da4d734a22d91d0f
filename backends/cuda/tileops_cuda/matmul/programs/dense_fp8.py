"""The dense FP8 product on Hopper, on `dense_loop.py`'s tiles.

FP8 WGMMAs keep too few bits for a long sum, and scales change with each block of K. So each
block's product is scaled and added in float32, by one consumer while the other multiplies. What
bounds it is the time from one product's end to the next one's start, so all else is done while a
product runs.

- A product and the sums must both fit in the registers, so a wide tile is multiplied in halves.
  One of middle width starts the next block's product before it adds this one's.
- The warp beside the loaders copies the scales to a ring of their own, and waits for none of them.
"""

import math
from dataclasses import dataclass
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
from tileops_cuda.matmul.programs.dense_halves import with_whole_sums
from tileops_cuda.matmul.programs.dense_loop import SPARE_SLOTS, rolled
from tileops_cuda.matmul.tiles import MOST_SLOTS, Build
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.grouped import SCALE_BLOCK, GroupedVariant
from tileops_portable.matmul.programs.groups import GroupedTiles, grouped_signature
from tileops_portable.matmul.programs.parts import add_up_slices, gemm_signature

_BATCH = 4  # Blocks of K whose scales are copied together, and whose products overlap.
_ROWS, _RUNS = 128, 16
_PITCH = 4 * (_ROWS + _RUNS)  # Bytes for the scales of a block of K: those of `a`, then of `b`.
_WIDEST_PANEL = 192
# Wider tiles have no registers for a second product. Narrower ones lose more time in fetching
# the longer code than they gain.
_OVERLAPPED_WIDTHS = (112, 128)

_COPY = """
__device__ __forceinline__ void copy_scale(int to, const void* scales, long long at) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;"
    ::"r"(to), "l"((const float*)scales + at) : "memory");
}
__device__ __forceinline__ void store_one(int to) {
  asm volatile("st.shared.f32 [%0], 1.0; fence.acq_rel.cta;" ::"r"(to) : "memory");
}
__device__ __forceinline__ void arrive_after_copies(int barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
__device__ __forceinline__ void load_pair(float* to, int from) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
    : "=f"(to[0]), "=f"(to[1]) : "r"(from) : "memory");
}
__device__ __forceinline__ int lap_is_over(int barrier, int lap) {
  int over;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2;"
    "selp.b32 %0, 1, 0, p; }" : "=r"(over) : "r"(barrier), "r"(lap) : "memory");
  return over;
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
    slot, lap = block.own[1] & 7, block.own[1] >> 3 & 1
    return block.spare + slot * (_BATCH * _PITCH), MOST_SLOTS + slot, lap


@T.macro
def _next_batch(block: Block) -> None:
    block.own[1] += T.Select(block.own[1] & 7 == SPARE_SLOTS - 1, 9 - SPARE_SLOTS, 1)


def _place_of(scales: Buffer, row: Expr, k: Expr) -> tuple[Expr, Expr]:
    """The tensor and the index. A dimension of size 1 serves every index."""
    row, k = T.min(row, scales.shape[-2] - 1), T.min(k, scales.shape[-1] - 1)
    return scales.data, row * scales.strides[-2] + k


def _load(tiles: CutTiles, block: Block, item: Expr) -> None:
    corner = dense_loop.announce(block, tiles, item)
    dense_loop.stream(block, tiles, corner, tiles.k_range(corner[0]))


@T.macro
def _post_scales(tiles: CutTiles, scales: GroupedTiles, block: Block, item: Expr) -> None:
    """Neighbouring lanes copy for neighbouring blocks of K, whose scales share a line of cache.
    The two rows that one thread of a consumer has end side by side. A tile starts on a multiple of
    its width, so its columns come in runs that each have one scale."""
    layer, top, column = tiles.locate(item)
    first, k_blocks = tiles.k_range(layer)
    lane = T.get_thread_binding() % WARP
    own, place = lane % _BATCH, lane // _BATCH
    strips = opaque(T.ceildiv(T.min(tiles.shape[0], tiles.out.shape[0] - top), 16))
    run = opaque(T.min(tiles.shape[1] & -tiles.shape[1], SCALE_BLOCK))
    for batch in rolled(opaque(T.ceildiv(k_blocks, _BATCH))):
        address, barriers, lap = _batch(block)
        k, to = opaque(first + batch * _BATCH + own), opaque(address + own * _PITCH + 4 * place)
        ptx.call("await_lap", block.empty(barriers), lap ^ 1)
        for half in T.unroll(2):
            if scales.scales_by_row():  # Those are applied at the end.
                ptx.call("store_one", to + 4 * _ROWS + 32 * half)
            else:
                row = (column + (8 * half + place) * run) // SCALE_BLOCK
                ptx.call(
                    "copy_scale", to + 4 * _ROWS + 32 * half, *_place_of(scales.b_scale, row, k)
                )
        for strip in rolled(strips):
            for half in T.unroll(2):
                row = top + 16 * strip + 4 * half + place // 2 + place % 2 * 8
                ptx.call(
                    "copy_scale", to + 64 * strip + 32 * half, *_place_of(scales.a_scale, row, k)
                )
        ptx.call("arrive_after_copies", block.full(barriers))
        _next_batch(block)


def _panel(width: int) -> int:
    return width if width <= _WIDEST_PANEL else width // 2


@dataclass(frozen=True)
class _Consumer:
    reader: Reader
    width: int
    sums: Buffer
    ahead: Buffer
    """The operands of the next block of K, and whether they have been seen to arrive."""

    @property
    def panel(self) -> int:
        return _panel(self.width)

    @property
    def run(self) -> int:
        return math.gcd(self.width, SCALE_BLOCK)


@T.macro
def _look_ahead(own: _Consumer) -> None:
    block = own.reader.block
    own.ahead[0], own.ahead[1] = own.reader.operands()
    own.ahead[2] = T.call_extern("int32", "lap_is_over", block.full(block.place[0]), block.place[1])


@T.macro
def _start(own: _Consumer, part: Buffer, column: int) -> Expr:
    """Gives the slot that it reads."""
    block, panel = own.reader.block, T.meta_var(own.panel)
    slot = opaque(block.place[0])
    if column == 0 and own.ahead[2] == 0:
        block.wait_full()
    T.warpgroup_fence_operand(part, num_regs=panel // 2)
    T.warpgroup_arrive()
    ptx.call(f"multiply_{panel}", part.data, own.ahead[0], own.ahead[1] + 8 * column)
    T.warpgroup_commit_batch()
    if column + panel == own.width:
        advance(block)
        _look_ahead(own)
    return slot


@T.macro
def _add(own: _Consumer, part: Buffer, column: int, slot: Expr, scales: Expr, later: int) -> None:
    """Scale a product once only so many `later` ones still run."""
    panel, run = T.meta_var(own.panel), own.run
    of_a, of_b = T.alloc_local((2,), "float32"), T.alloc_local((_RUNS,), "float32")
    ptx.call("load_pair", of_a.data, scales + (T.get_thread_binding() - WARPGROUP) // 4 * 8)
    for first in tuple(range(column // run // 2 * 2, (column + panel - 1) // run + 1, 2)):
        ptx.call("load_pair", T.address_of(of_b[first]), scales + 4 * (_ROWS + first))
    T.wait_wgmma(later)
    T.warpgroup_fence_operand(part, num_regs=panel // 2)
    if column + panel == own.width:
        own.reader.free(slot)
    for i in T.unroll(column // 2, (column + panel) // 2):
        own.sums[i] += part[i - column // 2] * (of_a[i // 2 % 2] * of_b[i // (run // 2)])
    T.warpgroup_fence_operand(own.sums, offset=column // 2, num_regs=panel // 2)


@T.macro
def _multiply_block(own: _Consumer, part: Buffer, scales: Expr) -> None:
    for column in tuple(range(0, own.width, own.panel)):
        _add(own, part, column, _start(own, part, column), scales, 0)


def _multiply_overlapped(own: _Consumer, parts: tuple[Buffer, Buffer], scales: Expr) -> None:
    """`_BATCH` products, each of which starts before the one before it is added."""
    slots = [_start(own, parts[0], 0)]
    for step in range(_BATCH):
        if later := int(step + 1 < _BATCH):
            slots.append(_start(own, parts[1 - step % 2], 0))
        _add(own, parts[step % 2], 0, slots[step], scales + step * _PITCH, later)


@T.macro
def _clear(sums: Buffer, first: int, end: int) -> None:
    for i in T.unroll(first, end):
        sums[i] = 0


@T.macro
def _multiply(reader: Reader, k_blocks: Expr, sums: Buffer, width: int) -> None:
    block, own = reader.block, _Consumer(reader, width, sums, T.alloc_local((3,), "int32"))
    overlaps = T.meta_var(width in _OVERLAPPED_WIDTHS)
    part = T.alloc_local((own.panel // 2,), "float32")
    second = T.alloc_local(part.shape, "float32")
    _clear(sums, 0, width // 2)
    T.clear(part)  # Or ptxas would keep it from one tile to the next.
    if overlaps:
        T.clear(second)
    _look_ahead(own)
    for batch in rolled(opaque(T.ceildiv(k_blocks, _BATCH))):
        address, barriers, lap = _batch(block)
        steps = opaque(T.min(k_blocks - batch * _BATCH, _BATCH))
        ptx.call("await_lap", block.full(barriers), lap)
        if overlaps and steps == _BATCH:
            _multiply_overlapped(own, (part, second), address)
        else:
            for step in rolled(steps):
                _multiply_block(own, part, address + step * _PITCH)
        T.sync_warp()
        ptx.call("arrive_if<0>", T.get_thread_binding() % WARP == 0, block.empty(barriers))
        _next_batch(block)
    _clear(sums, width // 2, int(sums.shape[0]))  # Until now, these registers held products.


@T.macro
def _scale_columns(scales: Buffer, column: Expr, sums: Buffer) -> None:
    """A warp reads each scale once, and passes it among its lanes."""
    lane, turns = T.get_thread_binding() % WARP, T.meta_var(int(sums.shape[0]) // 16)
    fetched = T.alloc_local((turns,), "float32")
    for turn in T.unroll(turns):
        place = T.meta_var(_place_of(scales, column + turn * WARP + lane, 0))
        fetched[turn] = T.call_extern("float32", "entry", *place)
    for strip in T.unroll(4 * turns):
        for i in T.unroll(2):
            scale = T.shfl_sync(fetched[strip // 4], strip % 4 * 8 + lane % 4 * 2 + i)
            for row in T.unroll(2):
                sums[4 * strip + 2 * row + i] *= scale


def _finish(tiles: CutTiles, reader: Reader, sums: Buffer) -> None:
    finish(reader, tiles, partial(copy_part, sums))


@T.macro
def _compute(tiles: CutTiles, scales: GroupedTiles, reader: Reader, item: Expr) -> None:
    block, sums = reader.block, dense_loop.alloc_sums(reader.block.build)
    dense_loop.multiply(reader, T.Select(item < 0, 0, count_blocks(tiles, item)), sums, _multiply)
    if scales.scales_by_row():
        _scale_columns(scales.b_scale, opaque(dense_loop.announced(block)[2]), sums)
    with_whole_sums(reader, sums, partial(_finish, tiles, reader))


def hopper_gemm_fp8(variant: GroupedVariant, build: Build) -> Any:
    A, B, _, Out, AScale, BScale, _ = grouped_signature(variant)
    dense = GemmVariant(variant.dtype, variant.out_dtype, overlap=True)
    Partials = gemm_signature(dense)[-1]
    panels = sorted(set(map(_panel, build.widths)))
    prelude = _COPY + ptx.for_each_width(_MULTIPLY, panels, variant.dtype)

    @T.prim_func
    def program(
        a: A, b: B, out: Out, a_scale: AScale, b_scale: BScale, partials: Partials,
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
        tiles = CutTiles(dense, (a, b, out, partials), cut, build)
        scales = GroupedTiles(variant, (a, b, out, a_scale, b_scale, None), (1, 1, SCALE_BLOCK))
        others = (partial(role, tiles, scales) for role in (_compute, _post_scales))
        roles = T.meta_var((partial(_load, tiles), *others))
        dense_loop.run_tiles(dense, build, cut, tiles.count, roles, prelude)
        if tiles.split:
            add_up_slices(dense, partials, None, out, build.cluster)

    return program
