"""GEMM for any GPU: one block for each output tile, with a pipelined loop over K.

With many rows the tensor cores are the bound, and large tiles reuse each loaded operand. With
few, reading `b` is the bound: tiles are narrow and deep, so that every processor streams a share
of it. When the output has too few tiles even so, K is split between blocks.
"""

from typing import Any

import tilelang.language as T

from tileops_portable import overlap
from tileops_portable.language import QUICK_PROVER, Buffer, Expr, assume_aligned, window
from tileops_portable.matmul.gemm import GemmVariant, Tiling
from tileops_portable.matmul.programs.parts import (
    GemmTiles,
    add_residual,
    add_up_slices,
    addend_types,
    apply_epilogue,
    apply_scale,
    gemm_signature,
)

_RANK_BLOCK = 32


@T.macro
def start_tile(tiles: GemmTiles, item: Expr) -> tuple[Expr, Expr, Expr]:
    """Find a tile's layer, row and column, and then wait until its inputs are ready."""
    layer, row, column = tiles.locate(item)
    for index in (row, column):  # Halves the bounds checks of each load.
        T.assume(index >= 0)
    overlap.wait_for_inputs(tiles.variant.overlap)
    return layer, row, column


@T.macro
def multiply(
    tiles: GemmTiles, tiling: Tiling, corner: tuple[Expr, Expr, Expr], product: Buffer
) -> None:
    """Add the tile's share of K to `product`."""
    variant, (layer, row, column) = T.meta_var(tiles.variant), corner
    a_shared = T.alloc_shared(tiles.a_shape(tiling.block_m), variant.dtype)
    b_shared = T.alloc_shared(tiles.b_shape(tiling.block_n), variant.dtype)
    first, k_blocks = tiles.k_range(layer)
    if tiles.split is not False:
        T.assume(first >= 0)
    for k in T.Pipelined(k_blocks, num_stages=tiling.stages):
        T.copy(tiles.a_tile(layer, row, first + k, tiling.block_m), a_shared)
        T.copy(tiles.b_tile(layer, column, first + k, tiling.block_n), b_shared)
        T.gemm(
            a_shared,
            b_shared,
            product,
            transpose_A=variant.trans_a,
            transpose_B=variant.trans_b,
        )


def tiled_gemm(variant: GemmVariant, tiling: Tiling) -> Any:
    A, B, Bias, Out, Partials = gemm_signature(variant)
    Residual, Low, Up = addend_types(variant)
    shape, thin = tiling[:2], tiling._replace(block_k=_RANK_BLOCK, stages=0)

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
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        tiles = GemmTiles(variant, (a, b, out, partials), tiling[:3])
        with T.Kernel(tiles.count, threads=tiling.threads) as item:
            assume_aligned(a, b, out)
            product = T.alloc_fragment(shape, "float32")
            layer, row, column = start_tile(tiles, item)

            T.clear(product)
            multiply(tiles, tiling, (layer, row, column), product)
            overlap.let_next_start(variant.overlap)
            apply_scale(variant, product, scale)
            if variant.low_rank:
                assume_aligned(low, up)
                if layer == 0:
                    second = GemmTiles(variant, (low, up, out, None), thin[:3])
                    multiply(second, thin, (0, row, column), product)
            if tiles.split:
                assume_aligned(partials)
                T.copy(product, window(partials, layer, row, column, shape))
            else:
                apply_epilogue(variant, product, bias, column)
                if variant.residual:
                    add_residual(product, residual, (layer, row, column))
                T.copy(product, window(out, layer, row, column, shape))
        if tiles.split:
            add_up_slices(variant, partials, bias, out, residual=residual)

    return program
