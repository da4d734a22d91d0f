"""Products of one `a` with several weights on Hopper. They are `gemm.py`'s, with K whole."""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.matmul.programs import gemm, product_loop
from tileops_cuda.matmul.programs.product_loop import Stages
from tileops_cuda.matmul.tiles import BLOCK_K, Tile
from tileops_portable.activations import activate
from tileops_portable.language import Buffer, Expr, strided, window
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import GemmTiles, gemm_signature, in_turn, joined_types


def _load_any(products: list[GemmTiles], stages: Stages, item: Expr) -> None:
    in_turn(products, item, lambda index, own: gemm.load(products[index], None, stages, own))


def _compute_any(
    products: list[GemmTiles],
    biases: tuple[Buffer, ...],
    stages: Stages,
    product: Buffer,
    item: Expr,
) -> None:
    def compute(index: int, own: Expr) -> None:
        gemm.compute(products[index], None, (biases[index], None, None), stages, product, own)

    in_turn(products, item, compute)


def hopper_joined_gemm(variants: tuple[GemmVariant, ...], tile: Tile, stage_count: int) -> Any:
    A = gemm_signature(variants[0])[0]
    B0, Bias0, Out0, B1, Bias1, Out1, B2, Bias2, Out2 = joined_types(variants)
    box = (*tile, BLOCK_K)

    @T.prim_func
    def program(
        a: A,
        b0: B0, bias0: Bias0, out0: Out0,
        b1: B1, bias1: Bias1, out1: Out1,
        b2: B2, bias2: Bias2, out2: Out2,
        blocks: T.int32,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(pipeline.PASS_CONFIGS)
        operands = T.meta_var(zip(variants, (b0, b1, b2), (out0, out1, out2), strict=True))
        products = [GemmTiles(variant, (a, b, out, None), box) for variant, b, out in operands]
        work = T.meta_var((blocks, sum(tiles.count for tiles in products)))
        roles = partial(_load_any, products), partial(_compute_any, products, (bias0, bias1, bias2))
        gemm.run_tiles(products[0], stage_count, work, *roles)

    return program


def _load_gated(tiles: GemmTiles, up: Buffer, stages: Stages, item: Expr) -> None:
    _, row, column = tiles.locate(item)
    rows, columns = tiles.shape
    product_loop.stream(
        stages,
        tiles.k_range(0)[1],
        lambda k: tiles.a_tile(0, row, k, rows),
        lambda k: tiles.b_tile(0, column, k, columns),
        lambda k: window(up, 0, column, k * BLOCK_K, (columns, BLOCK_K)),
    )


@T.macro
def _compute_gated(tiles: GemmTiles, stages: Stages, product: Buffer, item: Expr) -> None:
    rows, half = T.meta_var(tiles.shape)
    ups = T.alloc_fragment((rows, half), "float32")
    _, row, column = tiles.locate(item)
    product_loop.multiply(stages, tiles.k_range(0)[1], product)
    T.copy(product[:, half:], ups)
    for i, j in T.Parallel(rows, half):
        product[i, j] = activate(product[i, j], tiles.variant.activation) * ups[i, j]
    product_loop.store(stages, product, tiles.out, (0, row, column), columns=half)


def hopper_gated_gemm(variant: GemmVariant, tile: Tile, stage_count: int) -> Any:
    A, Gate, _, Out, _ = gemm_signature(variant)
    Up = strided("up", Gate.shape, variant.dtype)

    @T.prim_func
    def program(a: A, gate: Gate, up: Up, out: Out, blocks: T.int32) -> None:
        T.annotate_pass_configs({**pipeline.PASS_CONFIGS, "tl.enable_fast_math": True})
        tiles = GemmTiles(variant, (a, gate, out, None), (tile[0], tile[1] // 2, BLOCK_K))
        roles = partial(_load_gated, tiles, up), partial(_compute_gated, tiles)
        gemm.run_tiles(tiles, stage_count, (blocks, tiles.count), *roles, weights=2)

    return program
