"""Products of one `a` with several weights on Hopper. They are `gemm.py`'s, with K whole."""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.programs import dense_loop, gemm
from tileops_cuda.matmul.programs.dense_block import (
    Block,
    Cut,
    CutTiles,
    Reader,
)
from tileops_cuda.matmul.programs.dense_epilogue import copy_part, finish
from tileops_cuda.matmul.tiles import Build
from tileops_portable.activations import activate
from tileops_portable.language import Buffer, Expr, strided
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import gemm_signature, in_turn, joined_types


def _load_any(products: list[CutTiles], block: Block, item: Expr) -> None:
    in_turn(products, item, lambda index, own: gemm.load(products[index], None, None, block, own))


def _compute_any(
    products: list[CutTiles], biases: tuple[Buffer, ...], reader: Reader, item: Expr
) -> None:
    def finish_one(index: int, own: Expr) -> None:
        finish(reader, products[index], partial(copy_part, sums), (biases[index], None))

    sums = dense_loop.alloc_sums(reader.block.build)
    dense_loop.multiply(reader, products[0].k_range(0)[1], sums)
    in_turn(products, item, finish_one)


def hopper_joined_gemm(variants: tuple[GemmVariant, ...], build: Build) -> Any:
    A = gemm_signature(variants[0])[0]
    B0, Bias0, Out0, B1, Bias1, Out1, B2, Bias2, Out2 = joined_types(variants)

    @T.prim_func
    def program(
        a: A,
        b0: B0, bias0: Bias0, out0: Out0,
        b1: B1, bias1: Bias1, out1: Out1,
        b2: B2, bias2: Bias2, out2: Out2,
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
        operands = T.meta_var(zip(variants, (b0, b1, b2), (out0, out1, out2), strict=True))
        products = [
            CutTiles(variant, (a, b, out, None), cut, build) for variant, b, out in operands
        ]
        items = T.meta_var(sum(tiles.count for tiles in products))
        roles = partial(_load_any, products), partial(_compute_any, products, (bias0, bias1, bias2))
        dense_loop.run_tiles(
            variants[0], build, cut, items, roles, ptx.multiplies(variants[0], build.widths)
        )

    return program


def _load_gated(tiles: CutTiles, up: Buffer, block: Block, item: Expr) -> None:
    dense_loop.stream(block, tiles, dense_loop.announce(block, tiles, item), tiles.k_range(0), up)


@T.macro
def _multiply_apart(reader: Reader, k_blocks: Expr, sums: Buffer, width: int) -> None:
    """The second weight's sums end in the second half of the registers."""
    dense_loop.multiply_width(reader, k_blocks, sums, width)
    for i in tuple(reversed(range(width // 4))):
        sums[sums.shape[0] // 2 + i] = sums[width // 4 + i]


@T.macro
def _gate_part(activation: str, sums: Buffer, values: Buffer, first: int) -> None:
    half = T.meta_var(int(sums.shape[0]) // 2)
    for i in T.unroll(min(int(values.shape[0]), half - first)):
        values[i] = activate(sums[first + i], activation) * sums[half + first + i]


def _compute_gated(tiles: CutTiles, activation: str, reader: Reader, item: Expr) -> None:
    sums = dense_loop.alloc_sums(reader.block.build)
    dense_loop.multiply(reader, tiles.k_range(0)[1], sums, _multiply_apart)
    finish(reader, tiles, partial(_gate_part, activation, sums), weights=2)


def hopper_gated_gemm(variant: GemmVariant, build: Build) -> Any:
    A, Gate, _, Out, _ = gemm_signature(variant)
    Up = strided("up", Gate.shape, variant.dtype)
    assert variant.activation is not None
    activation, plain = variant.activation, variant._replace(activation=None)

    @T.prim_func
    def program(
        a: A, gate: Gate, up: Up, out: Out,
        block_m: T.int32, block_n: T.int32, swapped: T.int32, moves: T.int32,
        a_box: T.int32, b_box: T.int32, a_bytes: T.int32, slot_bytes: T.int32,
        loaded_bytes: T.int32, slots: T.int32, tail_rows: T.int32, tail_columns: T.int32,
        blocks: T.int32, lag: T.int32, band: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True})
        cut = T.meta_var(Cut(
            block_m, block_n, swapped, moves, a_box, b_box, a_bytes, slot_bytes, loaded_bytes,
            slots, tail_rows, tail_columns, blocks, lag, band,
        ))  # fmt: skip
        tiles = CutTiles(plain, (a, gate, out, None), cut, build, weights=2)
        roles = partial(_load_gated, tiles, up), partial(_compute_gated, tiles, activation)
        dense_loop.run_tiles(
            variant, build, cut, tiles.count, roles, ptx.multiplies(variant, build.widths)
        )

    return program
