"""What the programs on (token, choice) pairs share."""

import tilelang.language as T

from tileops_portable.authoring import RowTile
from tileops_portable.language import Buffer, Expr, divide, last_start, opaque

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
    """For a skipped pair it is one past the last expert, where a read gives 0."""
    expert = opaque(last_start(0, offsets.shape[0], lambda number: offsets[number - 1], row))
    T.assume(expert >= 0)
    return expert


def paired_column(place: Expr) -> Expr:
    """The column that a row keeps at that place, if it is `paired`: in each run of 32, those that
    are 4 apart are neighbours, as a tensor core gets them from a word of MXFP4."""
    return (place & -32) + (place & 6) * 4 + (place & 1) * 4 + (place >> 3 & 3)
