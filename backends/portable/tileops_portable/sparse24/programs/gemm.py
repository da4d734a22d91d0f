"""The 2:4 product for any GPU: one block for each output tile, with a pipelined loop over K.

The bounds are `gemm`'s, with half the products and 9/16 of the weight's bytes. A sparse product
takes its sparse operand on the left, so a block computes its tile transposed, and turns it in
shared memory. AMD's matrix cores are not given the positions: there the block first expands the
weight's tile in shared memory, which saves the bytes but not the products.
"""

from typing import Any

import tilelang.language as T
from tilelang.layout import Layout

from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    in_vectors,
    strided,
    warp_size,
    window,
)
from tileops_portable.matmul.gemm import ALIGN, GemmVariant
from tileops_portable.matmul.programs.parts import GemmTiles, add_up_slices, gemm_signature

STRIP = 16
"""The weight's rows that share a row of `positions`; also the columns that share an int16."""


def positions_type() -> Buffer:
    return strided("positions", (None, in_vectors("positions_width", ALIGN)), "int16")


def _stored_at(row: Expr, word: Expr) -> tuple[Expr, Expr]:
    """Where `positions` keeps a row's int16 of that number."""
    return row // STRIP, word // 4 * 64 + row % 8 * 8 + word % 4 * 2 + row % STRIP // 8


def _meant_by(strip: Expr, index: Expr) -> tuple[Expr, Expr]:
    """The inverse of `_stored_at`."""
    return strip * STRIP + index % 2 * 8 + index % 64 // 8, index // 64 * 4 + index % 8 // 2


@T.macro
def _expand(kept: Buffer, places: Buffer, dense: Buffer) -> None:
    for i, j in T.Parallel(*dense.shape):
        code = T.cast(places[i, j // STRIP], "int32") >> (j % STRIP // 4 * 4)
        second = T.if_then_else((code >> 2 & 3) == j % 4, kept[i, j // 4 * 2 + 1], 0)
        dense[i, j] = T.if_then_else((code & 3) == j % 4, kept[i, j // 4 * 2], second)


def tiled_gemm_sparse24(
    variant: GemmVariant, block_m: int, block_n: int, block_k: int, stages: int
) -> Any:
    A, Values, Bias, Out, Partials = gemm_signature(variant)
    Positions, sparse_cores = positions_type(), warp_size() == 32
    vector = ALIGN if sparse_cores else 1  # TileLang cannot spell a vector of int16 in HIP.

    @T.prim_func
    def program(
        a: A, values: Values, positions: Positions, bias: Bias, out: Out, partials: Partials
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        tiles = GemmTiles(variant, (a, values, out, partials), (block_m, block_n, block_k))
        with T.Kernel(tiles.count, threads=4 * warp_size()) as item:
            assume_aligned(a, values, positions, out)
            a_shared = T.alloc_shared((block_m, block_k), variant.dtype)
            kept = T.alloc_shared((block_n, block_k // 2), variant.dtype)
            places = T.alloc_shared((block_n, block_k // STRIP), "int16")
            out_shared = T.alloc_shared((block_m, block_n + ALIGN), variant.dtype)
            product = T.alloc_fragment((block_n, block_m), "float32")
            T.annotate_layout({places: Layout(places.shape, _stored_at)})
            if not sparse_cores:
                dense = T.alloc_shared((block_n, block_k), variant.dtype)
            layer, row, column = tiles.locate(item)
            first, k_blocks = tiles.k_range(layer)
            for index in (row, column, first):  # Halves the bounds checks of each load.
                T.assume(index >= 0)

            T.clear(product)
            for k in T.Pipelined(k_blocks, num_stages=stages):
                T.copy(tiles.a_tile(layer, row, first + k, block_m), a_shared)
                T.copy(window(values, 0, column, (first + k) * (block_k // 2), kept.shape), kept)
                for i, j in T.Parallel(block_n // STRIP, block_k, coalesced_width=vector):
                    places[_meant_by(i, j)] = positions[
                        column // STRIP + i, (first + k) * block_k + j
                    ]
                if sparse_cores:
                    T.gemm_sp(kept, places, a_shared, product, transpose_B=True)
                else:
                    _expand(kept, places, dense)
                    T.gemm(dense, a_shared, product, transpose_B=True)
            if tiles.split:
                for j, i in T.Parallel(block_n, block_m):
                    partials[layer, row + i, column + j] = product[j, i]
            else:
                if variant.bias:
                    for j, i in T.Parallel(block_n, block_m):
                        product[j, i] += T.cast(bias[column + j], "float32")
                for j, i in T.Parallel(block_n, block_m):
                    out_shared[i, j] = product[j, i]
                T.copy(out_shared[:, :block_n], window(out, 0, row, column, (block_m, block_n)))
        if tiles.split:
            add_up_slices(variant, partials, bias, out)

    return program
