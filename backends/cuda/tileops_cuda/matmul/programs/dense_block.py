"""What the threads of a block of `dense_loop.py` know: the shape of its tiles, and its ring."""

from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from tileops_cuda.hopper import SWIZZLE_BYTES, WARP
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.tiles import BOX_BYTES, Build
from tileops_portable.language import Buffer, Expr, opaque, quotient
from tileops_portable.matmul.gemm import GemmVariant
from tileops_portable.matmul.programs.parts import GemmTiles, slice_of_k

NOTES = 32
"""More tiles than a loader can be ahead of a consumer, which is one for each slot and loader."""
JOINED = 31
"""The last pair of barriers, for `dense_halves.py`."""


@dataclass(frozen=True)
class Cut:
    """A program's last parameters, which `CutProduct.cut` gives."""

    block_m: Expr
    block_n: Expr
    swapped: Expr
    moves: Expr
    """1 if a tile may overlap its neighbour."""
    a_box: Expr
    b_box: Expr
    a_bytes: Expr
    """Where `b` starts in a slot."""
    slot_bytes: Expr
    loaded_bytes: Expr
    slots: Expr
    tail_rows: Expr
    tail_columns: Expr
    """The box of the output's that a tile's last part fills, if it is not a whole one."""
    blocks: Expr
    lag: Expr
    band: Expr
    """So many rows of tiles are walked down before moving right."""

    @property
    def tall(self) -> Expr:
        return T.Select(self.swapped != 0, self.block_n, self.block_m)

    @property
    def wide(self) -> Expr:
        return T.Select(self.swapped != 0, self.block_m, self.block_n)


@T.macro
def _on_host(size: Expr) -> Expr:
    """Found before a launch, it becomes a parameter. Without a call, TileLang would inline it."""
    found = T.cast(T.call_extern("int64", "labs", T.cast(size, "int64")), "int32")
    return found


def _inverse(divisor: Expr) -> Expr:
    return _on_host(T.uint32(2**32 - 1) // T.cast(T.max(divisor, 1), "uint32"))


def _divide(dividend: Expr, divisor: Expr, inverse: Expr) -> tuple[Expr, Expr]:
    """The quotient and the remainder, at a fifth of a division's cost."""
    whole = opaque(T.call_extern("int32", "divide_by_inverse", dividend, divisor, inverse))
    return whole, opaque(dividend - whole * divisor)


class CutTiles(GemmTiles):
    """An item is a tile, or a cluster's tiles. So many `weights` share the columns of one, and K is
    sliced in steps of so many `panels` of 128 bytes.

    A block's first load waits for its tile's place, so the host does every division."""

    def __init__(
        self,
        variant: GemmVariant,
        tensors: tuple[Buffer, ...],
        cut: Cut,
        build: Build,
        weights: int = 1,
        panels: int = 1,
    ) -> None:
        tensors = (*tensors[:3], None) if build.halves else tensors  # It takes no slices.
        super().__init__(variant, tensors, (1, 1, panels * SWIZZLE_BYTES // tensors[0].dtype.bytes))
        self.moves, self.cluster, self.k_blocks = cut.moves, build.cluster, _on_host(self._k_blocks)
        self.halves = build.halves
        self.shape = cut.block_m, cut.block_n // weights
        self.span = self.shape[0] * build.cluster, self.shape[1]
        sizes = zip(self.out.shape[-2:], self.span, strict=True)
        self.rows, self.columns = (_on_host(quotient(size - 1, span) + 1) for size, span in sizes)
        self.count = _on_host(self.layers * self.rows * self.columns)
        self._whole_bands = _on_host(quotient(self.rows, cut.band))
        left_over = _on_host(self.rows - self._whole_bands * cut.band)
        self._layer, self._band, self._height, self._last_height = (
            (size, _inverse(size))
            for size in (self.rows * self.columns, cut.band * self.columns, cut.band, left_over)
        )
        self._share = _on_host(quotient(self.k_blocks, self.layers))

    def locate(self, item: Expr) -> tuple[Expr, Expr, Expr]:
        """Walk down a band of rows before moving right, so that running blocks share operands."""
        layer, index = _divide(item, *self._layer)
        band, within = _divide(index, *self._band)
        last = band == self._whole_bands
        height = map(partial(T.Select, last), self._last_height, self._height)
        column, down = _divide(within, *height)
        row, column = (band * self._height[0] + down) * self.span[0], column * self.span[1]
        row += T.get_block_binding() % self.cluster * self.shape[0]
        # TMA is slow past a matrix's end, so a last tile moves back over its neighbour. Both store
        # the same numbers there. A tile of a transposed matrix would straddle lines of the cache.
        (rows, columns), variant = self.out.shape[-2:], self.variant
        if not variant.trans_a:
            row -= self.moves * T.max(row - T.max(rows - self.shape[0], 0), 0)
        if variant.trans_b and self.b.dtype.bytes == 2:  # Quantised weights come in blocks.
            column -= self.moves * T.max(column - T.max(columns - self.shape[1], 0), 0)
        return layer, opaque(row), opaque(column)

    def layer_of(self, item: Expr) -> Expr:
        return 0 if self.split is False else _divide(item, *self._layer)[0]

    def k_range(self, layer: Expr) -> tuple[Expr, Expr]:
        if self.halves:
            rank, odd = T.get_block_binding() % 2, self.k_blocks & 1
            return rank * ((self.k_blocks >> 1) + odd), (self.k_blocks >> 1) + (1 - rank) * odd
        if self.split is False:
            return 0, self.k_blocks
        return slice_of_k(self.k_blocks, self.layers, layer, lambda *_: self._share)


@T.macro
def count_blocks(tiles: CutTiles, item: Expr) -> Expr:
    """Those of K. The tensor cores wait while a consumer finds this."""
    cell = T.alloc_local((1,), "int32")
    cell[0] = tiles.k_range(0)[1] if tiles.halves else tiles.k_blocks
    if tiles.split:
        cell[0] = tiles.k_range(tiles.layer_of(item))[1]
    result = cell[0]
    return result


@dataclass(frozen=True)
class Block:
    """Shared memory holds the ring, the boxes on their way out, the spare bytes, another block's
    sums, a note of where each recent tile lies, and the barriers. The pairs after the slots' are
    the program's."""

    build: Build
    cut: Cut
    start: Expr
    place: Buffer
    """This thread's slot of the ring, and its lap."""
    own: Buffer
    """A loader's next step, and a count for the program's use."""
    turn: Buffer

    @property
    def rank(self) -> Expr:
        return T.get_block_binding() % self.build.blocks

    @property
    def slot(self) -> Expr:
        return self.start + self.place[0] * self.cut.slot_bytes

    @property
    def boxes(self) -> Expr:
        return self.start + self.build.ring_bytes

    @property
    def spare(self) -> Expr:
        return self.boxes + self.build.consumers * self.build.boxes * BOX_BYTES

    @property
    def joining(self) -> Expr:
        return self.spare + self.build.spare_bytes

    def note(self, index: Expr) -> Expr:
        return self.joining + self.build.joining_bytes + 16 * index

    def full(self, slot: Expr) -> Expr:
        return self.note(NOTES + slot)

    def empty(self, slot: Expr) -> Expr:
        return self.full(slot) + 8

    def expect(self, size: Expr) -> Expr:
        return ptx.call("expect_bytes", self.full(self.place[0]), size)

    def wait_empty(self) -> Expr:
        # A new barrier counts as having finished lap 1, so the first lap does not wait.
        return ptx.call("await_lap", self.empty(self.place[0]), self.place[1] ^ 1)

    def wait_full(self) -> Expr:
        return ptx.call("await_lap", self.full(self.place[0]), self.place[1])


@T.macro
def advance(block: Block, slots: int = 1) -> None:
    place = block.place
    wraps = opaque(T.cast(place[0] + slots >= block.cut.slots, "int32"))
    place[0] = T.Select(
        wraps != 0, place[0] + slots - block.cut.slots if slots > 1 else 0, place[0] + slots
    )
    place[1] = place[1] ^ wraps


@dataclass(frozen=True)
class Reader:
    """A consumer's view of the ring. Its addresses in the first slot are in units of 16 bytes."""

    block: Block
    consumer: Expr
    tall: Expr
    wide: Expr
    empty: Expr
    """Each of a warp's first lanes frees the slot in one block of the cluster."""

    def operands(self) -> tuple[Expr, Expr]:
        skipped = self.block.place[0] * (self.block.cut.slot_bytes >> 4)
        return self.tall + skipped, self.wide + skipped

    def free(self, slot: Expr, condition: Expr = True) -> Expr:
        cluster = self.block.build.cluster
        frees = T.And(T.get_thread_binding() % WARP < cluster, condition)
        return ptx.call(f"arrive_if<{cluster - 1}>", frees, self.empty + 16 * slot)
