"""INT4 programs for any GPU.

`tiled_gemm_int4` is bound by the instructions that expand codes when it has few tokens, and by
the tensor cores when it has many. A block pipelines codes, scales and tokens through shared
memory, and expands the codes into the registers of the product's first operand.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require_each, within
from tileops_portable.int4.kernel import TILE_COLUMNS, TILE_ROWS, TILE_WORDS
from tileops_portable.int4.programs.weights import (
    GROUP_STEP,
    expand_tile,
    product_signature,
    weight_of,
    weight_signature,
    word_of,
)
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    divide,
    opaque,
    optional,
    quotient,
    strided,
    warp_size,
)

COLUMNS_AT_ONCE = 256


def tiled_gemm_int4(
    dtype: str, has_bias: bool, span: int, tokens: int, rows: int, columns: int, stages: int
) -> Any:
    """So many columns as `span` are known to share a scale."""
    A, Codes, Scales, Bias, Out = product_signature(dtype, has_bias)
    tiles, words_wide = rows // TILE_ROWS, columns // TILE_COLUMNS * TILE_WORDS

    @T.prim_func
    def program(
        a: A, codes: Codes, scales: Scales, bias: Bias, out: Out, group_size: T.int32
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        token_blocks = T.ceildiv(out.shape[0], tokens)
        blocks = token_blocks * T.ceildiv(out.shape[1], rows)
        with T.Kernel(blocks, threads=4 * warp_size()) as block:
            assume_aligned(a, codes, scales)
            a_shared = T.alloc_shared((tokens, columns), dtype)
            words = T.alloc_shared((tiles, words_wide), "int32")
            groups = T.alloc_shared((columns // span, rows), "int32")
            weights = T.alloc_fragment((rows, columns), dtype)
            sums = T.alloc_fragment((rows, tokens), "float32")
            row_block = divide(block, token_blocks)
            token_block = opaque(block - row_block * token_blocks)
            for index in (row_block, token_block):
                T.assume(index >= 0)
            token, row = token_block * tokens, row_block * rows

            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(a.shape[1], columns), num_stages=stages):
                T.copy(a[token, step * columns], a_shared)
                T.copy(codes[row_block * tiles, step * words_wide], words)
                for s, i in T.Parallel(*groups.shape):
                    groups[s, i] = scales[quotient(step * columns + s * span, group_size), row + i]
                expand_tile(words, groups, weights)
                T.gemm(weights, a_shared, sums, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(rows, tokens):
                shift = T.cast(bias[row + i], "float32") if has_bias else 0
                out[token + j, row + i] = sums[i, j] + shift

    return program


def _assert_order(op: str, order: Buffer, first: Expr) -> None:
    """An entry past the last reads 0, which is in range."""
    require_each(lambda j: within(order[first + j], 0, order.shape[0] - 1), op, "order")


def reorder_columns(dtype: str, order_dtype: str) -> Any:
    """`out[:, j] = a[:, order[j]]`, and zeros in the columns that pad `out`."""
    A, Out = (strided(name, (None, None), dtype) for name in ("a", "out"))
    Order = optional(T.dynamic("k"), order_dtype)

    @T.prim_func
    def program(a: A, order: Order, out: Out) -> None:
        per_row = T.ceildiv(out.shape[1], COLUMNS_AT_ONCE)
        with T.Kernel(out.shape[0] * per_row, threads=COLUMNS_AT_ONCE) as block:
            row = divide(block, per_row)
            first = opaque(block - row * per_row) * COLUMNS_AT_ONCE
            for j in T.Parallel(COLUMNS_AT_ONCE):
                source = T.if_then_else(first + j < order.shape[0], order[first + j], -1)
                out[row, first + j] = a[row, source]
            if row == 0:
                _assert_order("gemm_int4", order, first)

    return program


def dequantize_int4(dtype: str, order_dtype: str | None) -> Any:
    """Bound by writing `out`. A thread expands one column of a tile's 16 rows."""
    Codes, Scales = weight_signature()
    Order, Out = optional(T.dynamic("k"), order_dtype), strided("out", (None, None), dtype)

    @T.prim_func
    def program(codes: Codes, scales: Scales, order: Order, out: Out, group_size: T.int32) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        per_tile = T.ceildiv(out.shape[1], COLUMNS_AT_ONCE)
        with T.Kernel(codes.shape[0] * per_tile, threads=COLUMNS_AT_ONCE) as block:
            tile = divide(block, per_tile)
            strip = opaque(block - tile * per_tile)
            for index in (tile, strip):
                T.assume(index >= 0)
            words = T.alloc_shared((1, COLUMNS_AT_ONCE // TILE_COLUMNS * TILE_WORDS), "int32")
            groups = T.alloc_shared((COLUMNS_AT_ONCE // GROUP_STEP, TILE_ROWS), "int32")
            row, first = tile * TILE_ROWS, strip * COLUMNS_AT_ONCE
            T.copy(codes[tile, strip * words.shape[1]], words)
            for s, i in T.Parallel(*groups.shape):
                groups[s, i] = scales[quotient(first + s * GROUP_STEP, group_size), row + i]
            if False if order_dtype is None else tile == 0:
                _assert_order("dequantize_int4", order, first)
            for j in T.Parallel(COLUMNS_AT_ONCE):
                if first + j < out.shape[1]:
                    place = first + j if order_dtype is None else order[first + j]
                    for i in T.unroll(TILE_ROWS):
                        word = words[0, word_of(i, j)]
                        out[row + i, place] = weight_of(word, groups[j // GROUP_STEP, i], i, j)

    return program
