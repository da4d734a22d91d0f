"""What the programs on (token, choice) pairs share."""

import tilelang.language as T

from tileops_portable.authoring import RowTile
from tileops_portable.language import Buffer, Expr, divide, opaque

AT_ONCE = 8
"""The choices of a token whose loads are in flight together."""


@T.macro
def piece_of(block: Expr, pieces: Expr, tile: RowTile) -> tuple[Expr, Expr]:
    """A block's token and first column, where a row has so many pieces."""
    token = divide(block, pieces)
    piece = opaque(block - token * pieces)
    T.assume(token >= 0)
    T.assume(piece >= 0)
    return token, piece * tile.shape[1]


@T.macro
def expert_of(offsets: Buffer, row: Expr) -> Expr:
    """By bisection, as `offsets` is a few lines of cache. For a skipped pair it is one past the
    last expert, where a read gives 0."""
    bounds = T.alloc_local((2,), "int32")
    bounds[0] = 0
    bounds[1] = offsets.shape[0]
    while bounds[0] < bounds[1]:
        middle = opaque((bounds[0] + bounds[1]) >> 1)
        is_past = offsets[middle] <= row
        bounds[0] = T.if_then_else(is_past, middle + 1, bounds[0])
        bounds[1] = T.if_then_else(is_past, bounds[1], middle)
    expert = opaque(bounds[0])
    T.assume(expert >= 0)
    return expert
