"""How a tile program declares and reads the tensors that `specs/int4/packing.py` describes."""

import tilelang.language as T

from tileops_portable.int4.kernel import TILE_COLUMNS, TILE_ROWS, TILE_WORDS
from tileops_portable.language import Buffer, Expr, in_vectors, optional, strided
from tileops_portable.matmul.gemm import ALIGN

GROUP_STEP = 16


def weight_signature() -> tuple[Buffer, Buffer]:
    """The types of `codes` and `scales`."""
    return (
        strided("codes", (None, in_vectors("column_tiles", TILE_WORDS)), "int32"),
        strided("scales", (None, in_vectors("row_tiles", TILE_ROWS)), "int32"),
    )


def product_signature(dtype: str, has_bias: bool) -> tuple[Buffer, ...]:
    """The types of `a`, `codes`, `scales`, `bias` and `out`."""
    return (
        strided("a", (None, in_vectors("a_width", ALIGN)), dtype),
        *weight_signature(),
        optional(T.dynamic("bias_size"), dtype if has_bias else None),
        strided("out", (None, None), dtype),
    )


def scale_of(group: Expr) -> Expr:
    return T.reinterpret(group & -16, "float32")


def word_of(row: Expr, column: Expr) -> Expr:
    """Where in its row of `codes` a weight lies."""
    within = row % 8 * 16 + column % 8 // 2 * 4 + column % TILE_COLUMNS // 16
    return column // TILE_COLUMNS * TILE_WORDS + within


def weight_of(word: Expr, group: Expr, row: Expr, column: Expr) -> Expr:
    """In float32, from its word of `codes` and its word of `scales`."""
    nibble = column % 2 * 4 + column % 16 // 8 * 2 + row % TILE_ROWS // 8
    return T.cast((word >> 4 * nibble & 15) - (group & 15), "float32") * scale_of(group)


@T.macro
def expand_tile(words: Buffer, groups: Buffer, weights: Buffer) -> None:
    """`groups` has a row of scales' words for each run of columns that share them."""
    span = T.meta_var(int(weights.shape[1]) // int(groups.shape[0]))
    # In pairs, since TileLang warns that it cannot vectorise the plain loop.
    for i, pair in T.Parallel(weights.shape[0], weights.shape[1] // 2):
        word, group = words[i // TILE_ROWS, word_of(i, 2 * pair)], groups[2 * pair // span, i]
        for j in T.unroll(2):
            weights[i, 2 * pair + j] = weight_of(word, group, i, 2 * pair + j)
