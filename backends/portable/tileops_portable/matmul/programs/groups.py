"""What the grouped and the FP8 products share: a dense FP8 product is one of a single group.

Groups' sizes lie on the device, so a first launch lists the tiles of rows that they need.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.assertions import require_once, within
from tileops_portable.authoring import VECTOR_BYTES
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    clamped,
    in_vectors,
    opaque,
    optional,
    quotient,
    strided,
    window,
)
from tileops_portable.matmul.gemm import ALIGN
from tileops_portable.matmul.grouped import LISTED, SCALE_BLOCK, GroupedVariant
from tileops_portable.matmul.programs.parts import locate_tile

_THREADS = 256
_CLEARING_BLOCKS = 128


def grouped_passes(variant: GroupedVariant) -> dict[str, int]:
    # An exact division in the gate would be a function call for each element.
    return {**QUICK_PROVER, "tl.enable_fast_math": variant.gate is not None}


def grouped_signature(variant: GroupedVariant) -> tuple[Buffer, ...]:
    """The types of `a`, `b`, `offsets`, `out`, `a_scale`, `b_scale` and `listing`."""
    vector = VECTOR_BYTES // T.dtype(variant.dtype).bytes
    return (
        strided("a", (None, in_vectors("a_width", vector)), variant.dtype),
        strided("b", (None, None, in_vectors("b_width", vector)), variant.dtype),
        optional(T.dynamic("groups"), variant.offsets),
        strided("out", (None, in_vectors("out_width", ALIGN)), variant.out_dtype),
        strided("a_scale", (None,) * 2, "float32") if variant.scaled else optional(1, None),
        strided("b_scale", (None,) * 3, "float32") if variant.scaled else optional(1, None),
        optional(T.dynamic("listed"), variant.offsets and "int32"),
    )


@dataclass(frozen=True)
class Tile:
    group: Expr
    row: Expr
    end: Expr
    """Rows from here on are another group's."""
    column: Expr
    layer: Expr = 0
    """Which slice of K, if a single group's is cut."""


class GroupedTiles:
    """Cuts a grouped product into tiles of the output."""

    def __init__(
        self, variant: GroupedVariant, tensors: tuple[Buffer, ...], tile: tuple[int, int, int]
    ) -> None:
        self.variant = variant
        self.a, self.b, self.out, self.a_scale, self.b_scale, self.listing = tensors
        self.shape = tile
        self.columns = T.ceildiv(self.out.shape[1], tile[1])
        self.k_blocks = T.ceildiv(self.a.shape[1], tile[2])
        self.most_rows = (
            self.listing.shape[0] // LISTED
            if variant.offsets
            else T.ceildiv(self.out.shape[0], tile[0])
        )

    def rows(self) -> Expr:
        """How many tiles of rows there are. The listing's first integer holds that."""
        return opaque(self.listing[0]) if self.variant.offsets else self.most_rows

    def locate(self, item: Expr, rows: Expr) -> Tile:
        layer, index, column = locate_tile(item, rows, self.columns, (1, self.shape[1]))
        if self.variant.offsets is None:
            return Tile(0, index * self.shape[0], self.out.shape[0], column, layer)
        group, row, end = (opaque(self.listing[1 + index * LISTED + i]) for i in range(LISTED))
        return Tile(group, row, end, column)

    def b_row(self, tile: Tile, half: int) -> Expr:
        """Where the tile starts in `b`: in the gate's rows, or in the second half."""
        return tile.column + self.b.shape[1] // 2 if half else tile.column

    def a_tile(self, tile: Tile, k_block: Expr) -> Buffer:
        rows, _, depth = self.shape
        return window(self.a, 0, tile.row, k_block * depth, (rows, depth))

    def b_shape(self, columns: int) -> tuple[int, int]:
        return (columns, self.shape[2]) if self.variant.trans_b else (self.shape[2], columns)

    def b_tile(self, tile: Tile, k_block: Expr, half: int = 0) -> Buffer:
        n, k = self.b_row(tile, half), k_block * self.shape[2]
        corner = (n, k) if self.variant.trans_b else (k, n)
        return window(self.b, tile.group, *corner, self.b_shape(self.shape[1]))

    def scale_of_a(self, row: Expr, k_block: Expr) -> Expr:
        return _broadcast(self.a_scale, row, k_block)

    def scales_by_row(self) -> Expr:
        """Whether each row of `b` has a scale, and not each block of rows."""
        return self.b_scale.shape[1] > T.ceildiv(self.b.shape[1], SCALE_BLOCK)

    def scale_of_b(self, group: Expr, index: Expr, k_block: Expr) -> Expr:
        return _broadcast(self.b_scale, group, index, k_block)


def _broadcast(scales: Buffer, *index: Expr) -> Expr:
    """A dimension of size 1 serves every index."""
    inside = (T.min(i, size - 1) for i, size in zip(index, scales.shape, strict=True))
    return scales[tuple(inside)]


def group_rows(offsets: Buffer, group: Expr, rows: Expr) -> tuple[Expr, Expr]:
    """The group's first row and its end, within the tensor whatever the offsets hold."""
    first = T.if_then_else(group > 0, clamped(offsets, group - 1, rows), 0)
    return first, T.max(clamped(offsets, group, rows), first)


@T.macro
def list_tiles(offsets: Buffer, listing: Buffer, out: Buffer, block_m: int) -> None:
    """A block for each group lists its tiles. The other blocks clear the rows of no group."""
    groups, rows = offsets.shape[0], out.shape[0]
    with T.Kernel(groups + _CLEARING_BLOCKS, threads=_THREADS) as block:
        assume_aligned(out)
        counts = T.alloc_fragment((_THREADS,), "int32")
        before = T.alloc_fragment((1,), "int32")
        if block < groups:
            room = opaque(listing.shape[0] // LISTED)
            T.clear(counts)
            for chunk in T.serial(T.ceildiv(block, _THREADS)):
                for i in T.Parallel(_THREADS):
                    start, stop = group_rows(offsets, chunk * _THREADS + i, rows)
                    tiles = quotient(stop - start + block_m - 1, block_m)
                    counts[i] += T.if_then_else(chunk * _THREADS + i < block, tiles, 0)
            T.reduce_sum(counts, before, dim=0)
            first, end = map(opaque, group_rows(offsets, block, rows))
            # Only offsets that fall can ask for more tiles than there is room for.
            place = opaque(T.max(T.min(before[0], room), 0))
            own = opaque(T.min(quotient(end - first + block_m - 1, block_m), room - place))
            for chunk in T.serial(T.ceildiv(own, _THREADS)):
                for i in T.Parallel(_THREADS):
                    tile = chunk * _THREADS + i
                    if tile < own:
                        listing[1 + (place + tile) * LISTED] = block
                        listing[2 + (place + tile) * LISTED] = first + tile * block_m
                        listing[3 + (place + tile) * LISTED] = end
            if block == groups - 1:
                listing[0] = place + own
            require_once(within(offsets[block], first, rows), "grouped_gemm", "offsets")
        else:
            top = opaque(clamped(offsets, groups - 1, rows) + block - groups)
            for turn in T.serial(T.ceildiv(rows - top, _CLEARING_BLOCKS)):
                for chunk in T.serial(T.ceildiv(out.shape[1], _THREADS * ALIGN)):
                    for j in T.Parallel(_THREADS * ALIGN):
                        out[top + turn * _CLEARING_BLOCKS, chunk * _THREADS * ALIGN + j] = 0
