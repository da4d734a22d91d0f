"""What the kernels on (token, choice) pairs share."""

import tilelang.language as T

from tileops.backend import Call
from tileops_portable.language import Expr, divide, opaque
from tileops_portable.rows.tiling import RowTile
from tileops_portable.target import MAX_EXTENT, TileKernel, ceil_div

AT_ONCE = 8
"""The choices of a token whose loads are in flight together."""
_NARROWEST_PIECE = 128


@T.macro
def piece_of(block: Expr, pieces: Expr, tile: RowTile) -> tuple[Expr, Expr]:
    """A block's token and first column, where a row has so many pieces."""
    token = divide(block, pieces)
    piece = opaque(block - token * pieces)
    T.assume(token >= 0)
    T.assume(piece >= 0)
    return token, piece * tile.shape[1]


class PairKernel(TileKernel):
    pairs: str
    """A tensor of shape `[T, k]`."""

    def decline(self, call: Call) -> str | None:
        tokens, k = call.tensors[self.pairs].shape
        pieces = ceil_div(call.tensors[self.arguments[0]].shape[1], _NARROWEST_PIECE)
        if tokens * max(k, pieces) > MAX_EXTENT:
            return f"it takes up to {MAX_EXTENT // max(k, pieces)} such tokens, not {tokens}"
        return super().decline(call)
