"""Experts in 4 bits, for any GPU.

With few tokens for each expert, the product is bound by reading the codes and by the instructions
that expand them. It is `tiled_gemm_int4`'s loop, on the tiles that `groups.py` lists: the weights
are the first operand, and are expanded straight into its registers.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.authoring import RowTile
from tileops_portable.experts.packed import EXPANDED_WORDS, MXFP4_GROUP, WORD_CODES
from tileops_portable.experts.programs.pairs import piece_of
from tileops_portable.int4.kernel import TILE_ROWS
from tileops_portable.int4.programs.weights import expand_tile
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    in_vectors,
    quotient,
    strided,
    warp_size,
    window,
)
from tileops_portable.matmul.grouped import GroupedVariant
from tileops_portable.matmul.programs.groups import GroupedTiles, grouped_signature, list_tiles
from tileops_portable.rows.programs.tiling import alloc_rows


def _factor(scale: Expr) -> Expr:
    """An e8m0 byte is a float32's exponent, but for 0, which is subnormal, and 255, a NaN."""
    byte = T.cast(scale, "int32")
    half = T.if_then_else(T.Or(byte == 0, byte == 255), 1 << 22, 0)
    return T.reinterpret(byte << 23 | half, "float32")


def _value(codes: Expr, place: Expr, factor: Expr) -> Expr:
    """One product moves a code's sign and its three other bits to a float32's. They then hold the
    value over 2¹²⁶, a subnormal one too."""
    code = T.cast(codes >> 4 * place & 15, "uint32")
    bits = code * T.uint32(1 << 28 | 1 << 22) & T.uint32(1 << 31 | 7 << 22)
    return T.reinterpret(bits, "float32") * 2.0**126 * factor


@T.macro
def _expand_mxfp4(words: Buffer, scales: Buffer, weights: Buffer) -> None:
    for i, pair in T.Parallel(weights.shape[0], weights.shape[1] // 2):
        byte = words[i, 2 * pair // WORD_CODES] >> pair % 4 * 8
        factor = scales[2 * pair // MXFP4_GROUP, i]
        for j in T.unroll(2):
            weights[i, 2 * pair + j] = _value(byte, j, factor)


def packed_product(
    variant: GroupedVariant,
    mxfp4: bool,
    span: int,
    tokens: int,
    rows: int,
    columns: int,
    stages: int,
) -> Any:
    """So many columns as `span` are known to share a scale."""
    A, _, Offsets, Out, _, _, Listing = grouped_signature(variant)
    Codes = strided("codes", (None, None, in_vectors("code_vectors", 4)), "int32")
    Scales = strided("scales", (None,) * 3, "uint8" if mxfp4 else "int32")
    height = 1 if mxfp4 else TILE_ROWS  # The rows whose codes share a row of words.
    word_shape = rows // height, columns * height // WORD_CODES

    @T.prim_func
    def program(
        a: A,
        codes: Codes,
        scales: Scales,
        offsets: Offsets,
        out: Out,
        listing: Listing,
        group_size: T.int32,
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        tiles = GroupedTiles(variant, (a, codes, out, None, None, listing), (tokens, rows, columns))
        list_tiles(offsets, listing, out, tokens)
        with T.Kernel(tiles.most_rows * tiles.columns, threads=4 * warp_size()) as item:
            assume_aligned(a, codes, out)
            a_shared = T.alloc_shared((tokens, columns), variant.dtype)
            words = T.alloc_shared(word_shape, "int32")
            groups = T.alloc_shared((columns // span, rows), "float32" if mxfp4 else "int32")
            weights = T.alloc_fragment((rows, columns), variant.dtype)
            sums = T.alloc_fragment((rows, tokens), "float32")
            listed = tiles.rows()
            if item < listed * tiles.columns:
                tile = tiles.locate(item, listed)
                for index in (tile.row, tile.column, tile.group):
                    T.assume(index >= 0)

                T.clear(sums)
                for k in T.Pipelined(tiles.k_blocks, num_stages=stages):
                    T.copy(tiles.a_tile(tile, k), a_shared)
                    top, left = T.meta_var(tile.column // height), T.meta_var(k * word_shape[1])
                    T.copy(window(codes, tile.group, top, left, word_shape), words)
                    for i, s in T.Parallel(rows, columns // span):
                        if mxfp4:
                            first = T.meta_var(k * (columns // span))
                            groups[s, i] = _factor(scales[tile.group, tile.column + i, first + s])
                        else:
                            group = T.meta_var(quotient(k * columns + s * span, group_size))
                            groups[s, i] = scales[tile.group, group, tile.column + i]
                    (_expand_mxfp4 if mxfp4 else expand_tile)(words, groups, weights)
                    policy = T.GemmWarpPolicy.FullRow
                    T.gemm(weights, a_shared, sums, transpose_B=True, policy=policy)
                for i, j in T.Parallel(rows, tokens):
                    if tile.row + j < tile.end:
                        out[tile.row + j, tile.column + i] = sums[i, j]

    return program


def dequantize_mxfp4(dtype: str) -> Any:
    """Bound by writing `out`. A thread expands one word, to one vector."""
    rows, words = T.dynamic("rows"), T.dynamic("words")
    Codes, Out = (
        strided("codes", (rows, words), "int32"),
        T.Tensor((rows, words * WORD_CODES), dtype),
    )
    Scales = strided("scales", (rows, None), "uint8")
    tile = RowTile(EXPANDED_WORDS, 1, WORD_CODES)

    @T.prim_func
    def program(codes: Codes, scales: Scales, out: Out, pieces: T.int32) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(rows * pieces, threads=tile.threads) as block:
            values = alloc_rows(tile, dtype)
            row, start = piece_of(block, pieces, tile)
            for i, j in T.Parallel(*tile.shape):
                factor = _factor(scales[row, (start + j) // MXFP4_GROUP])
                values[i, j] = _value(codes[row, (start + j) // WORD_CODES], j % WORD_CODES, factor)
            for i, j in T.Parallel(*tile.shape):
                out[row, start + j] = values[i, j]

    return program
