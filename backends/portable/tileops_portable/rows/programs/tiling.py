"""Tiles of rows, in registers."""

import tilelang.language as T

from tileops_portable.authoring import (
    VECTOR_BYTES,
    RowTile,
    TallTile,
    ceil_div,
)
from tileops_portable.language import Buffer, Expr

_LINE_BYTES = 128


def layout_of(tile: RowTile | TallTile) -> Buffer:
    """Neighbouring threads hold neighbouring vectors, so that every access is coalesced."""
    lanes, vector = tile.lanes, tile.vector
    if isinstance(tile, RowTile):
        return T.Fragment(
            tile.shape,
            forward_thread_fn=lambda i, j: i * lanes + j // vector % lanes,
            forward_index_fn=lambda i, j: j // (vector * lanes) * vector + j % vector,
        )
    at_once = tile.threads // lanes
    return T.Fragment(
        tile.shape,
        forward_thread_fn=lambda i, j: i % at_once * lanes + j // vector,
        forward_index_fn=lambda i, j: i // at_once * vector + j % vector,
    )


@T.macro
def alloc_rows(tile: RowTile | TallTile, dtype: str) -> Buffer:
    values = T.alloc_fragment(tile.shape, dtype)
    T.annotate_layout({values: layout_of(tile)})
    return values


def alloc_lanes(tile: RowTile) -> Buffer:
    """One float32 in each thread."""
    return alloc_rows(RowTile(tile.lanes, 1, 1), "float32")


@T.macro
def prefetch(tensor: Buffer, row: Expr, column: Expr, tile: RowTile) -> None:
    """Ask L2 for a tile of a matrix, which costs no registers."""
    (rows, chunk), step = tile.shape, _LINE_BYTES // tensor.dtype.bytes
    for i, j in T.Parallel(rows, ceil_div(chunk, step)):
        if row + i < tensor.shape[0] and column + j * step < tensor.shape[1]:
            T.prefetch_l2(tensor[row + i, column + j * step])


def wide(value: Expr) -> Expr:
    return T.cast(value, "float32")


def is_aligned(width: int, dtype: str) -> bool:
    """Whether rows of that width can be read in whole vectors."""
    return width * T.dtype(dtype).bytes % VECTOR_BYTES == 0
