"""The INT4 product with many tokens on Hopper, on `dense_loop.py`'s tiles with the sides swapped.

With few tokens, expanding the codes is the bound, and with many, the tensor cores are.

- A slot holds 128 columns: two panels of tokens, then the codes, then their scales.
- Each consumer warp expands a tile of 16 by 64 codes into the registers of a WGMMA's first
  operand, while the WGMMA of the tile before it runs.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.int4.hopper import DEPTH, PANELS
from tileops_cuda.int4.programs import instructions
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
from tileops_cuda.matmul.tiles import Build
from tileops_portable.int4.kernel import TILE_COLUMNS, TILE_ROWS, TILE_WORDS
from tileops_portable.int4.programs.weights import product_signature
from tileops_portable.language import Buffer, Expr, opaque, quotient
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import add_up_slices, gemm_signature


def _scales_at(cut: Cut, span_index: Expr) -> Expr:
    return cut.a_bytes + cut.block_n * (DEPTH // 2 + 4 * span_index)


def _load(
    tiles: CutTiles, scales: Buffer, span: int, group_size: Expr, block: Block, item: Expr
) -> None:
    cut, (layer, token, row) = block.cut, dense_loop.announce(block, tiles, item)
    first, k_blocks = tiles.k_range(layer)

    def load(tensor_map: Expr, offset: Expr, x: Expr, y: Expr) -> None:
        to, barrier = block.slot + offset, block.full(block.place[0])
        T.evaluate(ptx.call("load_box<0>", tensor_map, to, barrier, x, y, 0))

    def fill(step: Expr) -> None:
        column = opaque((first + step) * DEPTH)
        T.evaluate(block.expect(cut.loaded_bytes))
        codes = ptx.tensor_map(tiles.b, cut.b_box, PANELS * TILE_WORDS, swizzle=0)
        load(codes, cut.a_bytes, (first + step) * PANELS * TILE_WORDS, row // TILE_ROWS)
        for panel in range(PANELS):
            tokens = ptx.tensor_map(tiles.a, cut.a_box)
            load(tokens, panel * (cut.a_bytes // PANELS), column + panel * TILE_COLUMNS, token)
        for index in range(DEPTH // span):
            words = ptx.tensor_map(scales, 1, cut.block_n, swizzle=0)
            load(words, _scales_at(cut, index), row, quotient(column + index * span, group_size))

    dense_loop.for_own_steps(block, k_blocks, fill)


@dataclass(frozen=True)
class _Weights:
    """A thread's share of a slot, and of the two panels' WGMMA operands."""

    dtype: str
    span: int
    words: Buffer
    groups: Buffer
    pairs: Buffer


@T.macro
def _read(weights: _Weights, block: Block) -> None:
    cut, thread = block.cut, T.get_thread_binding() - WARPGROUP
    tile, lane = thread // WARP, thread % WARP
    for panel in T.unroll(PANELS):
        at = block.slot + cut.a_bytes + (tile * PANELS + panel) * (4 * TILE_WORDS) + 16 * lane
        ptx.call("load_vector", T.address_of(weights.words[4 * panel]), at)
    for i in T.unroll(weights.groups.shape[0]):
        at = block.slot + _scales_at(cut, i // 2) + 4 * (tile * TILE_ROWS + i % 2 * 8 + lane // 4)
        ptx.call("load_word", T.address_of(weights.groups[i]), at)


@T.macro
def _expand(weights: _Weights, panel: int) -> None:
    for i in T.unroll(16):
        strip = T.meta_var(4 * panel + i // 4)
        codes = T.meta_var(weights.words[strip] >> i % 4 * 4)
        group = T.meta_var(weights.groups[strip * 16 // weights.span * 2 + i % 2])
        weights.pairs[16 * panel + i] = instructions.weight_pair(codes, group, weights.dtype)
    ptx.call("pin_pairs", T.address_of(weights.pairs[16 * panel]))


@T.macro
def _multiply(weights: _Weights, reader: Reader, k_blocks: Expr, sums: Buffer, width: int) -> None:
    block = reader.block
    block.wait_full()
    _read(weights, block)
    _expand(weights, 0)
    for k in rolled(k_blocks):
        slot, tokens = opaque(block.place[0]), opaque(reader.operands()[1])
        advance(block)
        for panel in tuple(range(PANELS)):
            operands = T.meta_var(
                (T.address_of(weights.pairs[16 * panel]), tokens + panel * 8 * width)
            )
            T.warpgroup_arrive()
            ptx.call(f"multiply_{width}", sums.data, *operands)
            T.warpgroup_commit_batch()
            if panel == 0:
                _expand(weights, 1)
        if k + 1 < k_blocks:
            block.wait_full()
            _read(weights, block)
            T.wait_wgmma(1)
            _expand(weights, 0)
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(sums, num_regs=width // 2)
        reader.free(slot)


@T.macro
def _compute(tiles: CutTiles, bias: Buffer, span: int, reader: Reader, item: Expr) -> None:
    k_blocks = opaque(count_blocks(tiles, item))
    sums = dense_loop.alloc_sums(reader.block.build)
    words = T.alloc_local((4 * PANELS,), "int32")
    groups = T.alloc_local((2 * DEPTH // span,), "int32")
    pairs = T.alloc_local((16 * PANELS,), "int32")
    weights = _Weights(tiles.variant.dtype, span, words, groups, pairs)
    T.clear(sums)
    dense_loop.multiply(reader, k_blocks, sums, partial(_multiply, weights))
    finish(reader, tiles, partial(copy_part, sums), (bias, None))


def hopper_gemm_int4(dtype: str, has_bias: bool, span: int, build: Build) -> Any:
    variant = GemmVariant(dtype, dtype, bias=has_bias, overlap=True)
    A, Codes, Scales, Bias, _ = product_signature(dtype, has_bias)
    Out, Partials = gemm_signature(variant)[-2:]
    prelude = instructions.hopper_prelude(dtype, build.widths)

    @T.prim_func
    def program(
        a: A, codes: Codes, scales: Scales, bias: Bias, out: Out, partials: Partials,
        group_size: T.int32,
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
        tiles = CutTiles(variant, (a, codes, out, partials), cut, build, panels=PANELS)
        roles = (
            partial(_load, tiles, scales, span, group_size),
            partial(_compute, tiles, bias, span),
        )
        dense_loop.run_tiles(variant, build, cut, tiles.count, roles, prelude)
        if tiles.split:
            add_up_slices(variant, partials, bias, out, build.cluster)

    return program
