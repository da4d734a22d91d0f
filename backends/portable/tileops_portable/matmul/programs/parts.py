"""What every GEMM program shares: its signature, its tile order and its epilogue."""

from collections.abc import Callable, Iterator, Sequence

import tilelang.language as T

from tileops_portable import overlap
from tileops_portable.activations import activate
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    divide,
    in_vectors,
    opaque,
    optional,
    round_up_to,
    strided,
    window,
)
from tileops_portable.matmul.gemm import ALIGN, GemmVariant

WARPS = 4
"""In a block of the grouped and the convolving programs."""
_BAND = 8
_AT_ONCE = 8  # Slices whose loads are in flight together.
Divide = Callable[[Expr, Expr], Expr]


def gemm_signature(variant: GemmVariant) -> tuple[Buffer, ...]:
    """The types of `a`, `b`, `bias`, `out` and `partials`."""
    # Each has sizes of its own: a padded operand is wider than its partner is long.
    outer = (None,) * (2 if variant.batched else 1)
    out = strided("out", (*outer, in_vectors("out_width", ALIGN)), variant.out_dtype)
    return (
        strided("a", (*outer, in_vectors("a_width", ALIGN)), variant.dtype),
        strided("b", (*outer, in_vectors("b_width", ALIGN)), variant.dtype),
        optional(T.dynamic("bias_size"), variant.dtype if variant.bias else None),
        out,
        optional(1, None)
        if variant.batched
        else strided("partials", (None, None, in_vectors("partials_width", ALIGN)), "float32"),
    )


def addend_types(variant: GemmVariant) -> tuple[Buffer, ...]:
    """The types of `residual`, and of `low` and `up`, whose product is added to that of `a` and
    `b`, and which lie as those do."""
    outer = (None,) * (2 if variant.batched else 1)

    def matrix(name: str, dtype: str, present: bool) -> Buffer:
        shape = (*outer, in_vectors(f"{name}_width", ALIGN))
        return strided(name, shape, dtype) if present else optional(1, None)

    low_rank = (matrix(name, variant.dtype, variant.low_rank) for name in ("low", "up"))
    return matrix("residual", variant.out_dtype, variant.residual), *low_rank


def joined_types(variants: Sequence[GemmVariant]) -> Iterator[Buffer]:
    """The types of `b`, `bias` and `out`, for each product in turn."""
    for index, variant in enumerate(variants):
        yield strided(f"b{index}", (None, in_vectors(f"b{index}_width", ALIGN)), variant.dtype)
        yield optional(T.dynamic(f"bias{index}_size"), variant.dtype if variant.bias else None)
        yield strided(f"out{index}", (None, in_vectors(f"out{index}_width", ALIGN)), variant.dtype)


class GemmTiles:
    """Cuts a product into work items: a tile of the output, in one batch or one slice of K."""

    def __init__(
        self,
        variant: GemmVariant,
        tensors: tuple[Buffer, Buffer, Buffer, Buffer],
        tile: tuple[int, int, int],
    ) -> None:
        self.variant = variant
        self.a, self.b, out, partials = tensors
        self.out, self.partials = out, partials
        whole = variant.batched or partials is None
        self.layers = out.shape[0] if variant.batched else 1 if whole else partials.shape[0]
        self.split = False if whole else self.layers > 1
        """Whether K is cut into slices, whose float32 products a second launch adds up."""
        self.rows = T.ceildiv(out.shape[-2], tile[0])
        self.columns = T.ceildiv(out.shape[-1], tile[1])
        self.count = self.layers * self.rows * self.columns
        self.shape, self._tile = tile[:2], tile
        self._k_blocks = T.ceildiv(self.a.shape[-2 if variant.trans_a else -1], tile[2])

    def a_shape(self, rows: int) -> tuple[int, int]:
        return (self._tile[2], rows) if self.variant.trans_a else (rows, self._tile[2])

    def b_shape(self, columns: int) -> tuple[int, int]:
        return (columns, self._tile[2]) if self.variant.trans_b else (self._tile[2], columns)

    def a_tile(self, layer: Expr, row: Expr, k_block: Expr, rows: int) -> Buffer:
        k = k_block * self._tile[2]
        corner = (k, row) if self.variant.trans_a else (row, k)
        return window(self.a, layer, *corner, self.a_shape(rows))

    def b_tile(self, layer: Expr, column: Expr, k_block: Expr, columns: int) -> Buffer:
        k = k_block * self._tile[2]
        corner = (column, k) if self.variant.trans_b else (k, column)
        batch = T.min(layer, self.b.shape[0] - 1)  # One b may serve every batch.
        return window(self.b, batch, *corner, self.b_shape(columns))

    def locate(self, item: Expr) -> tuple[Expr, Expr, Expr]:
        """The item's layer, first row and first column."""
        return locate_tile(item, self.rows, self.columns, self._tile)

    def k_range(self, layer: Expr) -> tuple[Expr, Expr]:
        """The layer's first block of K, and how many it has."""
        if self.split is False:
            return 0, self._k_blocks
        return slice_of_k(self._k_blocks, self.layers, layer)


@T.macro
def in_turn(products: Sequence[GemmTiles], item: Expr, work: Callable[[int, Expr], None]) -> None:
    """Number the items of several products in a row. Call `work(product, its own item)`."""
    for index in tuple(range(len(products))):
        own = opaque(item - sum(tiles.count for tiles in products[:index]))
        if T.And(own >= 0, own < products[index].count):
            work(index, own)


def slice_of_k(
    k_blocks: Expr, slices: Expr, index: Expr, divide: Divide = divide
) -> tuple[Expr, Expr]:
    share = divide(k_blocks, slices)
    extra = opaque(k_blocks - share * slices)
    first = opaque(index * share + T.min(index, extra))
    return first, opaque(share + T.if_then_else(index < extra, 1, 0))


@T.macro
def locate_tile(
    item: Expr, rows: Expr, columns: Expr, tile: tuple[Expr, ...], divide: Divide = divide
) -> Expr:
    """Walk down a band of rows before moving right, so that running blocks share operands in L2."""
    rows, columns = opaque(rows), opaque(columns)
    layer = divide(item, rows * columns)
    index = opaque(item - layer * (rows * columns))
    top = divide(index, _BAND * columns) * _BAND
    height = opaque(T.min(_BAND, rows - top))
    within = opaque(index - top * columns)
    column = divide(within, height)
    row = opaque(top + within - column * height)
    return layer, row * tile[0], column * tile[1]


@T.macro
def apply_epilogue(variant: GemmVariant, product: Buffer, bias: Buffer, column: Expr) -> None:
    """Add the bias to a float32 tile and activate it, in place."""
    if variant.bias:
        for i, j in T.Parallel(*product.shape):
            product[i, j] += T.cast(bias[column + j], "float32")
    if variant.activation is not None:
        for i, j in T.Parallel(*product.shape):
            product[i, j] = activate(product[i, j], variant.activation)


@T.macro
def apply_scale(variant: GemmVariant, product: Buffer, scale: Expr) -> None:
    if variant.scaled:
        for i, j in T.Parallel(*product.shape):
            product[i, j] *= scale


@T.macro
def add_residual(product: Buffer, residual: Buffer, corner: tuple[Expr, Expr, Expr]) -> None:
    """It may be the output itself, since each entry is read before it is written."""
    layer, row, column = corner
    batch = T.meta_var((layer,) if len(residual.shape) == 3 else ())
    assume_aligned(residual)
    for i, j in T.Parallel(*product.shape):
        product[i, j] += T.cast(residual[(*batch, row + i, column + j)], "float32")


@T.macro
def add_up_slices(
    variant: GemmVariant,
    partials: Buffer,
    bias: Buffer,
    out: Buffer,
    cluster: int = 1,
    residual: Buffer = None,
) -> None:
    """The second launch of a split product. The order is fixed, so the bits repeat.
    TileLang gives every launch of a program the same `cluster`, which must divide the grid."""
    width = 1024
    per_row = round_up_to(T.ceildiv(out.shape[1], width), cluster)
    with T.Kernel(out.shape[0] * per_row, threads=256) as block:
        overlap.let_next_start(variant.overlap)
        assume_aligned(partials, out)
        row = divide(block, per_row)
        column = opaque(block - row * per_row) * width
        total = T.alloc_fragment((1, width), "float32")
        T.clear(total)
        overlap.wait_for_inputs(variant.overlap)
        for batch in T.unroll(T.ceildiv(partials.shape[0], _AT_ONCE), unroll_factor=1):
            for layer in T.unroll(_AT_ONCE):  # One past the last reads as zeros.
                for i, j in T.Parallel(1, width):
                    total[i, j] += partials[batch * _AT_ONCE + layer, row + i, column + j]
        apply_epilogue(variant, total, bias, column)
        if variant.residual:
            add_residual(total, residual, (0, row, column))
        T.copy(total, out[row : row + 1, column : column + width])
