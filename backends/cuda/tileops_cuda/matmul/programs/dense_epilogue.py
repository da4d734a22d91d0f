"""How a consumer of `dense_loop.py` finishes its sums, a part at a time.

A part fills a box of 64 rows by 128 bytes, which leaves by TMA, and nobody waits for that. A
residual's boxes arrive through the ring, after the last block of K. The sums of a slice of K are
stored straight from the registers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.programs.dense_block import Block, Cut, CutTiles, Reader, advance
from tileops_cuda.matmul.programs.dense_loop import (
    Corner,
    announced,
    for_own_steps,
    for_value,
    rolled,
)
from tileops_cuda.matmul.tiles import BOX_BYTES
from tileops_portable.activations import activate
from tileops_portable.language import Buffer, Expr, assume_aligned, opaque

Addends = tuple[Buffer, Buffer]
"""The bias and the residual."""


def _part_width(tiles: CutTiles) -> int:
    return SWIZZLE_BYTES // tiles.out.dtype.bytes


def _box_corner(corner: Corner, swapped: Expr, tall: Expr, wide: Expr) -> Corner:
    """So far along each side of the tile."""
    layer, row, column = corner
    return layer, row + tall + swapped * (wide - tall), column + wide + swapped * (tall - wide)


def _coordinates(tensor: Buffer, corner: Corner) -> Corner:
    return corner[2], corner[1], corner[0] if len(tensor.shape) == 3 else 0


@T.macro
def _load_boxes(block: Block, residual: Buffer, corner: Corner, width: int, part: Expr) -> None:
    block.expect(block.cut.tall * SWIZZLE_BYTES)
    for consumer in rolled(opaque(block.cut.tall // 64)):
        at = T.meta_var(_box_corner(corner, block.cut.swapped, 64 * consumer, part * width))
        to, barrier = block.slot + consumer * BOX_BYTES, block.full(block.place[0])
        ptx.call(
            "load_box<0>", ptx.tensor_map(residual, 64), to, barrier, *_coordinates(residual, at)
        )


def stream_residual(block: Block, tiles: CutTiles, residual: Buffer, corner: Corner) -> None:
    """A slot for each part. It may be the output itself, since a part is read before it is sent."""
    width = _part_width(tiles)
    parts = T.ceildiv(block.cut.wide, width)
    parts = parts if tiles.split is False else T.Select(tiles.split, 0, parts)
    for_own_steps(block, opaque(parts), partial(_load_boxes, block, residual, corner, width))


@dataclass(frozen=True)
class _Part:
    values: Buffer
    swapped: bool
    corner: Corner
    width: Expr
    """Of the tile, from this part on."""

    def form(self, name: str, tensor: Buffer) -> str:
        return f"{name}_{tensor.dtype.bytes}<{self.swapped:d}>"

    def first_place(self) -> tuple[Expr, Expr]:
        """The row and column of this thread's first value."""
        thread = T.get_thread_binding()
        tall, wide = thread // WARP % 4 * 16 + thread % WARP // 4, thread % 4 * 2
        _, row, column = _box_corner(self.corner, int(self.swapped), tall, wide)
        unit = 1 if self.swapped else 2  # Unswapped, a pair of values is a vector.
        row, units = opaque(row), opaque(column // unit)
        for index in (self.corner[0], row, units):
            T.evaluate(T.assume(index >= 0))
        return row, units * unit

    def place(self, first: tuple[Expr, Expr], pair: Expr, second: Expr) -> tuple[Expr, Expr]:
        """That of value `2 * pair + second`, as a WGMMA leaves it."""
        tall, wide = pair % 2 * 8, pair // 2 * 8 + second
        return (
            (first[0] + wide, first[1] + tall)
            if self.swapped
            else (first[0] + tall, first[1] + wide)
        )


@T.macro
def _write_slice(part: _Part, partials: Buffer) -> None:
    assume_aligned(partials)
    first, held = T.meta_var(part.first_place()), T.meta_var(int(part.values.shape[0]))
    for strip in rolled(opaque(T.min(part.width // 16, held // 8))):
        for pair in T.unroll(4):
            for i in T.unroll(2) if part.swapped else T.vectorized(2):
                at = T.meta_var((part.corner[0], *part.place(first, 4 * strip + pair, i)))
                partials[at] = part.values[2 * pair + i]
        for i in T.unroll(held - 8):
            part.values[i] = part.values[i + 8]


@T.macro
def _add_bias(part: _Part, bias: Buffer) -> None:
    """With clamped indices, no load waits for a test or for another."""
    first, last = T.meta_var(part.first_place()), opaque(bias.shape[0] - 1)
    for i in T.unroll(part.values.shape[0]):
        column = T.min(part.place(first, i // 2, i % 2)[1], last)
        part.values[i] += T.call_extern("float32", "entry", bias.data, column)


@T.macro
def _add_residual(reader: Reader, part: _Part, residual: Buffer) -> None:
    block = reader.block
    block.wait_full()
    box = opaque(block.slot + reader.consumer * BOX_BYTES)
    for strip in T.unroll(part.values.shape[0] // 8):
        ptx.call(part.form("add_strip", residual), part.values.data, box, strip)


@T.macro
def _free_residual(reader: Reader) -> None:
    """Only once the sums are staged: until then a load may be under way, and TMA can pass it."""
    T.fence_proxy_async()
    T.sync_warp()
    reader.free(reader.block.place[0])
    advance(reader.block)


@T.macro
def _stage(reader: Reader, part: _Part, tiles: CutTiles, addends: Addends, box: Expr) -> None:
    variant, values = tiles.variant, T.meta_var(part.values)
    if variant.bias:
        _add_bias(part, addends[0])
    if variant.activation is not None:
        for i in T.unroll(values.shape[0]):
            values[i] = activate(values[i], variant.activation)
    if variant.residual:
        _add_residual(reader, part, addends[1])
    pitch = opaque(T.min(part.width * tiles.out.dtype.bytes, SWIZZLE_BYTES))
    for strip in T.unroll(values.shape[0] // 8):
        ptx.call(part.form("stage_strip", tiles.out), values.data, box, pitch, strip)
    if variant.residual:
        _free_residual(reader)


@T.macro
def _send(cut: Cut, part: _Part, out: Buffer, box: Expr) -> None:
    at = T.meta_var(_coordinates(out, part.corner))
    if part.width * out.dtype.bytes >= SWIZZLE_BYTES:
        ptx.call("store_box", ptx.tensor_map(out, 64), box, *at)
    elif part.width > 0:
        tail = T.meta_var((cut.tail_rows, cut.tail_columns, ptx.SWIZZLED * cut.swapped))
        ptx.call("store_box", ptx.tensor_map(out, *tail), box, *at)


@dataclass(frozen=True)
class _Sums:
    """A consumer's share of a tile."""

    take: Callable[[Buffer, int], None]
    values: Buffer
    corner: Corner
    width: Expr
    firsts: range
    """Each part's first register."""

    def part(self, first: Expr, swapped: bool, reader: Reader) -> _Part:
        corner = _box_corner(self.corner, int(swapped), 64 * reader.consumer, 2 * first)
        return _Part(self.values, swapped, corner, self.width - 2 * first)


@T.macro
def _finish_whole(
    reader: Reader, tiles: CutTiles, addends: Addends, sums: _Sums, swapped: bool
) -> None:
    """In rounds of as many parts as there are boxes."""
    block, boxes = reader.block, T.meta_var(reader.block.build.boxes)
    own = opaque(block.boxes + reader.consumer * boxes * BOX_BYTES)
    for start in tuple(range(0, len(sums.firsts), boxes)):
        firsts = T.meta_var(sums.firsts[start : start + boxes])
        if start == 0 or 2 * firsts[0] < sums.width:
            pipeline.wait_for_store(reader.consumer)
            for index in tuple(range(len(firsts))):
                if index == 0 or 2 * firsts[index] < sums.width:
                    sums.take(sums.values, firsts[index])
                    part = sums.part(firsts[index], swapped, reader)
                    _stage(reader, part, tiles, addends, own + index * BOX_BYTES)
            T.fence_proxy_async()
            pipeline.sync_consumer(reader.consumer)
            if T.shuffle_elect(WARPGROUP):
                for index in tuple(range(len(firsts))):
                    sent = sums.part(firsts[index], swapped, reader)
                    _send(block.cut, sent, tiles.out, own + index * BOX_BYTES)


@T.macro
def _finish_slice(reader: Reader, tiles: CutTiles, sums: _Sums) -> None:
    held = T.meta_var(sums.firsts.step)
    for turn in rolled(opaque(T.ceildiv(sums.width, 2 * held))):
        # Registers have no run-time index.
        for_value(turn * held, sums.firsts, partial(sums.take, sums.values))
        write = partial(_write_part, reader, tiles, sums, turn * held)
        for_value(reader.block.cut.swapped, reader.block.build.swaps, write)


def _write_part(reader: Reader, tiles: CutTiles, sums: _Sums, first: Expr, swapped: bool) -> None:
    _write_slice(sums.part(first, swapped, reader), tiles.partials)


@T.macro
def copy_part(sums: Buffer, values: Buffer, first: int, scale: Expr = None) -> None:
    for i in T.unroll(min(int(values.shape[0]), int(sums.shape[0]) - first)):
        values[i] = sums[first + i] if scale is None else sums[first + i] * scale


@T.macro
def finish(
    reader: Reader,
    tiles: CutTiles,
    take: Callable[[Buffer, int], None],
    addends: Addends = (None, None),
    weights: int = 1,
) -> None:
    """`take(values, first)` gives a part's values from the sums that start at `first`. So many
    `weights` shared the tile's width."""
    block, held = reader.block, T.meta_var(_part_width(tiles) // 2)
    values = T.alloc_local((held,), "float32")
    firsts = T.meta_var(range(0, max(block.build.widths) // 2 // weights, held))
    sums = _Sums(take, values, announced(block), opaque(block.cut.wide // weights), firsts)
    if tiles.split is False or tiles.layers <= 1:
        whole = partial(_finish_whole, reader, tiles, addends, sums)
        for_value(block.cut.swapped, block.build.swaps, whole)
    else:
        _finish_slice(reader, tiles, sums)
