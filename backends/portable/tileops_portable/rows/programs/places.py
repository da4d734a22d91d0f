"""Rows of `[batch, sequence, head, channel]` views, whose first three strides are all free.

A block takes consecutive rows, whatever sequences they fall in, so decode fills its tiles as
prefill does. A row past the end lands outside the batch, where reads give 0 and writes are dropped.
"""

from collections.abc import Sequence

import tilelang.language as T

from tileops_portable.language import Buffer, Expr, quotient

Places = Sequence[Buffer]
"""Each row's three indices. Kept in fragments, which hide their divisions from the prover."""


@T.macro
def locate(block: Expr, rows: int, middle: Expr, inner: Expr) -> Places:
    """Split the numbers of a block's rows, given the sizes of the second and third dimensions."""
    first = T.alloc_fragment((rows,), "int32")
    second = T.alloc_fragment((rows,), "int32")
    third = T.alloc_fragment((rows,), "int32")
    for i in T.Parallel(rows):
        second[i] = quotient(block * rows + i, inner)
        third[i] = block * rows + i - second[i] * inner
        first[i] = quotient(second[i], middle)
        second[i] = second[i] - first[i] * middle
    return first, second, third


def at(places: Places, row: Expr, column: Expr) -> tuple[Expr, ...]:
    return *(indices[row] for indices in places), column


@T.macro
def load_rows(tensor: Buffer, places: Places, start: Expr, tile: Buffer) -> None:
    for i, j in T.Parallel(*tile.shape):
        tile[i, j] = tensor[at(places, i, start + j)]


@T.macro
def store_rows(tile: Buffer, tensor: Buffer, places: Places, start: Expr) -> None:
    for i, j in T.Parallel(*tile.shape):
        tensor[at(places, i, start + j)] = tile[i, j]
