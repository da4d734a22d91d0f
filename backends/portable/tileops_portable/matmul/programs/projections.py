"""Products of one `a` with several weights, in one launch. They are `gemm.py`'s, with K whole."""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_portable import overlap
from tileops_portable.activations import activate
from tileops_portable.language import QUICK_PROVER, Buffer, Expr, assume_aligned, strided, window
from tileops_portable.matmul.gemm import GemmVariant, Tiling
from tileops_portable.matmul.programs.gemm import multiply, start_tile
from tileops_portable.matmul.programs.parts import (
    GemmTiles,
    apply_epilogue,
    gemm_signature,
    in_turn,
    joined_types,
)


@T.macro
def _project(
    products: list[GemmTiles],
    biases: tuple[Buffer, ...],
    tiling: Tiling,
    index: int,
    item: Expr,
) -> None:
    tiles = T.meta_var(products[index])
    assume_aligned(tiles.a, tiles.b, tiles.out)
    product = T.alloc_fragment(tiling[:2], "float32")
    _, row, column = start_tile(tiles, item)
    T.clear(product)
    multiply(tiles, tiling, (0, row, column), product)
    overlap.let_next_start(tiles.variant.overlap)
    apply_epilogue(tiles.variant, product, biases[index], column)
    T.copy(product, window(tiles.out, 0, row, column, tiling[:2]))


def joined_gemm(variants: tuple[GemmVariant, ...], tiling: Tiling) -> Any:
    A = gemm_signature(variants[0])[0]
    B0, Bias0, Out0, B1, Bias1, Out1, B2, Bias2, Out2 = joined_types(variants)

    @T.prim_func
    def program(
        a: A,
        b0: B0, bias0: Bias0, out0: Out0,
        b1: B1, bias1: Bias1, out1: Out1,
        b2: B2, bias2: Bias2, out2: Out2,
    ) -> None:  # fmt: skip
        T.annotate_pass_configs(QUICK_PROVER)
        operands = T.meta_var(zip(variants, (b0, b1, b2), (out0, out1, out2), strict=True))
        products = [
            GemmTiles(variant, (a, b, out, None), tiling[:3]) for variant, b, out in operands
        ]
        blocks = T.meta_var(sum(tiles.count for tiles in products))
        with T.Kernel(blocks, threads=tiling.threads) as item:
            in_turn(products, item, partial(_project, products, (bias0, bias1, bias2), tiling))

    return program


def gated_gemm(variant: GemmVariant, tiling: Tiling) -> Any:
    A, Gate, _, Out, _ = gemm_signature(variant)
    Up = strided("up", Gate.shape, variant.dtype)
    block_m, block_n, block_k, stages, threads = tiling

    @T.prim_func
    def program(a: A, gate: Gate, up: Up, out: Out) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        tiles = GemmTiles(variant, (a, gate, out, None), tiling[:3])
        with T.Kernel(tiles.count, threads=threads) as item:
            assume_aligned(a, gate, up, out)
            a_shared = T.alloc_shared((block_m, block_k), variant.dtype)
            gate_shared = T.alloc_shared((block_n, block_k), variant.dtype)
            up_shared = T.alloc_shared((block_n, block_k), variant.dtype)
            gates = T.alloc_fragment((block_m, block_n), "float32")
            ups = T.alloc_fragment((block_m, block_n), "float32")
            _, row, column = start_tile(tiles, item)

            T.clear(gates)
            T.clear(ups)
            for k in T.Pipelined(tiles.k_range(0)[1], num_stages=stages):
                T.copy(window(a, 0, row, k * block_k, a_shared.shape), a_shared)
                T.copy(window(gate, 0, column, k * block_k, gate_shared.shape), gate_shared)
                T.copy(window(up, 0, column, k * block_k, up_shared.shape), up_shared)
                T.gemm(a_shared, gate_shared, gates, transpose_B=True)
                T.gemm(a_shared, up_shared, ups, transpose_B=True)
            overlap.let_next_start(variant.overlap)
            for i, j in T.Parallel(block_m, block_n):
                gates[i, j] = activate(gates[i, j], variant.activation) * ups[i, j]
            T.copy(gates, window(out, 0, row, column, (block_m, block_n)))

    return program
