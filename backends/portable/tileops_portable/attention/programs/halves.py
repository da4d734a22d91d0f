"""Tiles of heads whose gradients are too wide for a warp's registers.

Two blocks then share a tile of rows, and each owns half of every head's channels. Both need whole
dot products, so each also loads the other half, into a buffer of its own.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.language import Buffer, Expr, opaque


@dataclass(frozen=True)
class Tile:
    own: Buffer
    other: Buffer | None
    width: int
    half: Expr
    """Which one the block owns; 0 if heads are whole."""

    @property
    def first(self) -> Expr:
        return self.half * self.width


def split_item(item: Expr, halved: bool) -> tuple[Expr, Expr]:
    """A block's number among those of its half, and that half."""
    if not halved:
        return item, 0
    return opaque(item // 2), item % 2


@T.macro
def alloc_tile(
    rows: int, width: int, dtype: str, half: Expr, both: bool, room: int | None = None
) -> Tile:
    """`room` is the width of a result that will leave through it."""
    own = T.alloc_shared((rows, width if room is None else max(width, room)), dtype)
    other = T.alloc_shared((rows, width), dtype) if both else None
    return Tile(own, other, width, half)


def start_loading(tensor: Buffer, corner: transfers.Corner, tile: Tile) -> None:
    transfers.start_loading(tensor, corner, tile.own, tile.first, tile.width)
    if tile.other is not None:
        transfers.start_loading(
            tensor, corner, tile.other, (1 - tile.half) * tile.width, tile.width
        )


def zero_unused_rows(tile: Tile, start: Expr, end: Expr) -> None:
    transfers.zero_unused_rows(tile.own, start, end)
    if tile.other is not None:
        transfers.zero_unused_rows(tile.other, start, end)


@T.macro
def dot_products(a: Tile, b: Tile, out: Buffer) -> None:
    T.gemm(a.own[:, 0 : a.width], b.own, out, transpose_B=True, policy=BY_ROWS, clear_accum=True)
    if a.other is not None:
        T.gemm(a.other, b.other, out, transpose_B=True, policy=BY_ROWS)
