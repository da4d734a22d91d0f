"""GEMM for any GPU: one block for each output tile, with a pipelined loop over K.

With many rows the tensor cores are the bound, and large tiles reuse each loaded operand. With
few, reading `b` is the bound: tiles are narrow and deep, so that every processor streams a share
of it. When the output has too few tiles even so, K is split between blocks.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.language import assume_aligned, window
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import (
    GemmTiles,
    add_up_slices,
    apply_epilogue,
    gemm_signature,
)


def tiled_gemm(
    variant: GemmVariant, block_m: int, block_n: int, block_k: int, stages: int, threads: int
) -> Any:
    A, B, Bias, Out, Partials = gemm_signature(variant)

    @T.prim_func
    def program(a: A, b: B, bias: Bias, out: Out, partials: Partials) -> None:
        tiles = GemmTiles(variant, (a, b, out, partials), (block_m, block_n, block_k))
        with T.Kernel(tiles.count, threads=threads) as item:
            assume_aligned(a, b, out)
            a_shared = T.alloc_shared(tiles.a_shape(block_m), variant.dtype)
            b_shared = T.alloc_shared(tiles.b_shape(block_n), variant.dtype)
            product = T.alloc_fragment((block_m, block_n), "float32")
            layer, row, column = tiles.locate(item)
            first, k_blocks = tiles.k_range(layer)
            for index in (row, column, first):  # Halves the bounds checks of each load.
                T.assume(index >= 0)

            T.clear(product)
            for k in T.Pipelined(k_blocks, num_stages=stages):
                T.copy(tiles.a_tile(layer, row, first + k, block_m), a_shared)
                T.copy(tiles.b_tile(layer, column, first + k, block_n), b_shared)
                T.gemm(
                    a_shared,
                    b_shared,
                    product,
                    transpose_A=variant.trans_a,
                    transpose_B=variant.trans_b,
                )
            if tiles.split:
                assume_aligned(partials)
                T.copy(product, window(partials, layer, row, column, (block_m, block_n)))
            else:
                apply_epilogue(variant, product, bias, column)
                T.copy(product, window(out, layer, row, column, (block_m, block_n)))
        if tiles.split:
            add_up_slices(variant, partials, bias, out)

    return program
