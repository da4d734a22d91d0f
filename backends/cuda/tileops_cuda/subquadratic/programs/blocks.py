"""Blocks of 16 by 16 in one warp's registers, and the tiles that they come from and go to.

A thread holds 8 floats of a block, or 4 *pairs* of bfloat16, in the order of a product's result.
That is also the order of both operands of `a @ b.T`, so one product's result can enter the next
from either side. A tile lies at an integer address, in swizzled panels of 64 columns.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.hopper import SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.subquadratic.delta import CHUNK
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.subquadratic.programs.tiles import Place
from tileops_portable.subquadratic.recurrences import PANEL

Corner = tuple[Expr, Expr]
"""A block's place in a tile, in blocks down and across."""
PANEL_BYTES = CHUNK * SWIZZLE_BYTES
"""A chunk's tokens, with 64 channels of each."""
_IN_FLIGHT = 4


def lane() -> Expr:
    return T.get_thread_binding() % WARP


def warp() -> Expr:
    """In its warpgroup."""
    return T.get_thread_binding() % WARPGROUP // WARP


def row_of(entry: Expr) -> Expr:
    """In its block, of this thread's float with that index."""
    return entry // 2 % 2 * 8 + lane() // 4


def column_of(entry: Expr) -> Expr:
    """The blocks that follow lie to the right."""
    return entry // 4 * 8 + lane() % 4 * 2 + entry % 2


def exp2(power: Expr) -> Expr:
    return T.call_extern("float32", "quick_exp2", power)


def round_pair(first: Expr, second: Expr) -> Expr:
    return T.call_extern("int32", "round_pair", first, second)


def half_of(pair: Expr, which: int) -> Expr:
    return T.reinterpret(pair & -0x10000 if which else pair << 16, "float32")


def entry_of(pairs: Buffer, entry: Expr) -> Expr:
    return T.Select(entry % 2 == 0, half_of(pairs[entry // 2], 0), half_of(pairs[entry // 2], 1))


@T.macro
def zeros(blocks: int) -> Buffer:
    values = T.alloc_local((8 * blocks,), "float32")
    for entry in T.unroll(8 * blocks):
        values[entry] = 0
    return values


@T.macro
def rounded(values: Buffer) -> Buffer:
    pairs = T.alloc_local((values.shape[0] // 2,), "int32")
    for i in T.unroll(pairs.shape[0]):
        pairs[i] = round_pair(values[2 * i], values[2 * i + 1])
    return pairs


@dataclass(frozen=True)
class Parts:
    """Blocks rounded, and what that leaves. Their sum has twice the bits of either."""

    high: Buffer
    low: Buffer


@T.macro
def in_parts(values: Buffer) -> Parts:
    high = rounded(values)
    low = T.alloc_local(high.shape, "int32")
    for i in T.unroll(high.shape[0]):
        low[i] = round_pair(
            values[2 * i] - half_of(high[i], 0), values[2 * i + 1] - half_of(high[i], 1)
        )
    return Parts(high, low)


def add_product(sums: Buffer, a: Buffer | Parts, b: Buffer | Parts, at: tuple[Expr, ...]) -> None:
    """Add `a @ b.T`, for the block of each of the three that `at` names."""
    left, right = ((x.high, x.low) if isinstance(x, Parts) else (x,) for x in (a, b))
    for x, y in [(left[0], part) for part in right] + [(part, right[0]) for part in left[1:]]:
        operands = sums[8 * at[0]], x[4 * at[1]], y[4 * at[2]]
        T.evaluate(ptx.call("multiply_blocks", *map(T.address_of, operands)))


@dataclass(frozen=True)
class Tile:
    address: Expr
    panel_bytes: int = PANEL_BYTES

    def vector(self, row: Expr, index: Expr) -> Expr:
        """The address of a row's 8 columns from `8 * index` on."""
        inside = row * SWIZZLE_BYTES + (index % 8 ^ row % 8) * 16
        return self.address + index // 8 * self.panel_bytes + inside

    def below(self, rows: Expr) -> "Tile":
        """A multiple of 8 rows further down."""
        return Tile(self.address + rows * SWIZZLE_BYTES, self.panel_bytes)

    def panel(self, index: Expr) -> "Tile":
        return Tile(self.address + index * self.panel_bytes, self.panel_bytes)

    def load(
        self, pairs: Buffer, block: Expr, at: Corner, turned: bool = False, right: bool = False
    ) -> Expr:
        """One that is `turned` is transposed. A `right` operand's registers are in the order that
        the tensor cores need, which saves moving them."""
        row = self._own_row(at, turned != right)
        return ptx.call(f"load_block<{turned:d}, {right:d}>", T.address_of(pairs[4 * block]), row)

    def store(self, pairs: Buffer, block: Expr, at: Corner, turned: bool = False) -> Expr:
        row = self._own_row(at, turned)
        return ptx.call(f"store_block<{turned:d}>", T.address_of(pairs[4 * block]), row)

    def _own_row(self, at: Corner, across_first: bool) -> Expr:
        down, across = (lane() // 8 % 2, lane() // 16)[:: -1 if across_first else 1]
        inside = Tile(0).vector(down * 8 + lane() % 8, across) ^ at[1] % 4 * 32
        return self.below(16 * at[0]).panel(at[1] // 4).address + inside


@T.macro
def alloc_tiles(size: int) -> Expr:
    """The address of so many bytes, at the start of the swizzle's pattern."""
    room = T.alloc_shared((size + 1024,), "uint8")
    return opaque(T.call_extern("int32", "address_in_shared", room.access_ptr("r")) + 1023 & -1024)


def start_product(
    sums: Buffer, pairs: Buffer, tile: Tile, down: bool = False, fresh: bool = False, strip: int = 0
) -> None:
    """A warpgroup's `sums += pairs @ tile.T`, from a `strip` of 16 columns on, or `pairs @ tile`
    if it sums `down` the tile."""
    name, start = f"multiply_{2 * int(sums.shape[0])}", tile.address >> 4
    for k in range(int(pairs.shape[0]) // 4):
        across = k // 4 * tile.panel_bytes + (strip + k % 4) * 32
        offset = 16 * k * SWIZZLE_BYTES if down else across
        operands = sums.data, T.address_of(pairs[4 * k]), start + offset // 16, tile.panel_bytes
        T.evaluate(ptx.call(f"{name}<{down:d}, {k > 0 or not fresh:d}>", *operands))


def pin(*registers: Buffer) -> None:
    """Keep the compiler from moving work on them across this point."""
    for each in registers:
        if str(each.dtype) == "int32":
            T.evaluate(ptx.call(f"pin_words<{each.shape[0]}>", each.data))
        else:
            T.warpgroup_fence_operand(each, num_regs=int(each.shape[0]))


def begin(*operands: Buffer) -> None:
    pin(*operands)
    T.evaluate(T.warpgroup_arrive())


def finish(*results: Buffer) -> None:
    T.evaluate(T.wait_wgmma(0))
    pin(*results)


@T.macro
def run_up(value: Expr) -> Expr:
    """The sum over this lane and those before it."""
    total = T.alloc_local((1,), "float32")
    total[0] = value
    for step in (1, 2, 4, 8, 16):
        before = T.shfl_up(total[0], step)
        total[0] += T.Select(lane() >= step, before, T.float32(0))
    found = total[0]
    return found


def _boxes(tensor: Buffer, rows: int, columns: int, swizzle: int) -> Expr:
    sizes, strides = (tuple(x)[::-1] for x in (tensor.shape, tensor.strides))
    return ptx.map_of(tensor, sizes, strides, (columns, 1, rows, 1), swizzle)


def start_loading(tensor: Buffer, place: Place, tile: Tile, rows: int, barrier: Expr) -> Expr:
    """A panel with so many rows, which is 0 outside the tensor."""
    boxes = _boxes(tensor, rows, PANEL, ptx.SWIZZLED)
    return ptx.call("load_tokens", boxes, tile.address, T.address_of(barrier), *_corner(place))


def prefetch(tensor: Buffer, place: Place, shape: tuple[int, int]) -> Expr:
    return ptx.call("prefetch_tokens", _boxes(tensor, *shape, 0), *_corner(place))


def _corner(place: Place) -> Place:
    batch, row, head, channel = place
    return channel, head, row, batch


@T.macro
def write_rows(
    tile: Tile, shape: tuple[int, int], tensor: Buffer, place: Place, count: Expr
) -> None:
    """One warp copies out the first `count` rows, as far as the tensor is wide."""
    across = T.meta_var(shape[1] // 8)
    down = T.meta_var(WARP // across)
    words = T.alloc_local((4 * _IN_FLIGHT,), "int32")
    row, vector = lane() // across, lane() % across
    corner = T.meta_var((place[0], place[1] + row, place[2], place[3] + 8 * vector))
    to, left = T.alloc_local((1,), "int64"), T.Select(corner[3] < tensor.shape[3], count - row, 0)
    to[0] = T.call_extern("int64", "address_in_tensor", tensor.data, offset(tensor, corner))
    step, own = 2 * down * tensor.strides[1], Tile(0, tile.panel_bytes).vector(row, vector)
    for first in tuple(range(0, shape[0], down * _IN_FLIGHT)):
        for n in T.unroll(_IN_FLIGHT):
            below = T.meta_var(first + n * down)
            at = T.meta_var(tile.address + below * SWIZZLE_BYTES + (own ^ below % 8 * 16))
            ptx.call("load_vector", T.address_of(words[4 * n]), at)
        for n in T.unroll(_IN_FLIGHT):
            inside = T.meta_var(first + n * down < left)
            ptx.call("write_vector", to.data, step, T.address_of(words[4 * n]), inside)


@T.macro
def write_through(pairs: Buffer, tile: Tile, tensor: Buffer, place: Place, count: Expr) -> None:
    """As `write_rows`, for a row of blocks. It passes through this warp's 16 rows of the tile."""
    own, strips = T.meta_var(tile.below(16 * warp())), T.meta_var(int(pairs.shape[0]) // 4)
    for strip in T.unroll(strips):
        own.store(pairs, strip, (0, strip))
    T.sync_warp()
    write_rows(own, (16, 16 * strips), tensor, place, count)


def offset(tensor: Buffer, place: Place) -> Expr:
    return sum(T.cast(i, "int64") * step for i, step in zip(place, tensor.strides, strict=True))


@T.macro
def clear_rows(tile: Tile, start: Expr, end: Expr) -> None:
    """One warp, in two panels. A weight of 0 would not cancel a NaN of the next sequence."""
    for n in T.serial(T.ceildiv(end - start, 2)):
        row = opaque(start + 2 * n + lane() // 16)
        if row < end:
            ptx.call("store_vector", tile.vector(row, lane() % 16), 0, 0, 0, 0)
    T.fence_proxy_async()
    T.sync_warp()
