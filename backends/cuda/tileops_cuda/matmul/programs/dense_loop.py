"""The loop of Hopper's dense products. It has the schedule of `product_loop.py`, but a tile's shape
is a run-time value, so that one program fills the last wave of any call.

- A tile has a tall side, of 64 for each consumer at work, and a wide side of any multiple of 16.
  The rows of `a` are the tall side, unless the two are swapped.
- The ring is cut into as many slots as fit, so small tiles get a deep one.
- One warp cannot issue loads as fast as small tiles are multiplied, so several take turns. They
  also tell the consumers where each tile lies.
- The two blocks of a cluster take tiles one under another. Each loads half of `b`, for both.
  Or they take one tile, and each half of K: see `dense_halves.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import tilelang.language as T

from tileops_cuda import pipeline
from tileops_cuda.hopper import SWIZZLE_BYTES, WARP, WARPGROUP
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.programs.dense_block import (
    JOINED,
    NOTES,
    Block,
    Cut,
    CutTiles,
    Reader,
    advance,
)
from tileops_cuda.matmul.tiles import BLOCK_K, BOX_BYTES, MOST_SLOTS, SHARED_BYTES, Build
from tileops_portable import overlap
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.matmul.gemm import GemmVariant

SPARE_SLOTS = 7
"""Pairs of barriers for a ring that the threads beside the loaders fill."""
_FAR = 2**30  # No matrix has this many rows and columns.
_WARPS = 12  # In the least block.

Corner = tuple[Expr, Expr, Expr]
"""A tile's layer, first row and first column."""


def rolled(count: Expr) -> Expr:
    """A loop that nvcc does not unroll, which keeps a program of many widths short."""
    return T.unroll(count, unroll_factor=1)


@T.macro
def _either(condition: Expr, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
    if condition:
        then()
    else:
        otherwise()


def for_value(value: Expr, choices: Sequence[int], work: Callable[[int], None]) -> None:
    """Call `work` with the constant that `value` equals, by bisection."""
    if middle := len(choices) // 2:
        halves = choices[:middle], choices[middle:]
        _either(value < choices[middle], *(partial(for_value, value, x, work) for x in halves))
    else:
        work(choices[0])


@T.macro
def _take_turns(block: Block, items: Expr, work: Callable[[Expr], None]) -> None:
    item = T.alloc_local((1,), "int32")
    item[0] = (T.get_block_binding() + block.turn[0] * block.cut.blocks) // block.build.blocks
    while item[0] < items:
        work(opaque(item[0]))
        item[0] += block.cut.blocks // block.build.blocks
        block.turn[0] += 1


@T.macro
def run_tiles(
    variant: GemmVariant,
    build: Build,
    cut: Cut,
    items: Expr,
    roles: Sequence[Callable[..., None]],
    multiplies: str,
) -> None:
    """The launch. The `roles` are those of the loaders, the consumers, and perhaps the warps
    beside the loaders. Each is called with the block, or a consumer's `Reader`, and each item."""
    helped = T.meta_var(len(roles) > 2)
    spared = T.meta_var(40 if helped else 24 if build.consumers == 2 else 32)
    with T.Kernel(
        cut.blocks,
        threads=WARPGROUP * (1 + build.consumers),
        cluster_dims=build.blocks if build.blocks > 1 else None,
        prelude=pipeline.PRELUDE + ptx.prelude(variant.out_dtype) + multiplies,
    ):
        shared = T.alloc_shared((SHARED_BYTES,), "uint8")
        place, own, turn = (
            T.alloc_local((2,), "int32"),
            T.alloc_local((2,), "int32"),
            T.alloc_local((1,), "int32"),
        )
        start = opaque(T.call_extern("int32", "address_in_shared", shared.access_ptr("r")))
        block, thread = Block(build, cut, start, place, own, turn), T.get_thread_binding()
        readers = T.meta_var(cut.tall // 16)
        count, warp = opaque(items), opaque(pipeline.uniform(thread // WARP))
        # A warp makes one barrier at a time, however many of its lanes ask.
        if warp < _WARPS and T.shuffle_elect(WARP):
            for slot in tuple(range(0, MOST_SLOTS, _WARPS)):
                ptx.call("init_barrier", block.full(slot + warp), 1)
                ptx.call("init_barrier", block.empty(slot + warp), readers * build.cluster)
            if helped and warp < SPARE_SLOTS:
                helpers = T.meta_var(WARPGROUP - build.loaders * WARP)
                ptx.call("init_barrier", block.full(MOST_SLOTS + warp), helpers)
                ptx.call("init_barrier", block.empty(MOST_SLOTS + warp), readers)
            if build.halves and warp == _WARPS - 1:
                ptx.call("init_barrier", block.full(JOINED), 1)
                ptx.call("init_barrier", block.empty(JOINED), WARPGROUP // WARP)
        place[0] = T.Select(warp < build.loaders, warp, 0)
        own[0] = place[0]
        place[1], own[1], turn[0] = 0, 0, 0
        ptx.call(f"publish_barriers<{build.blocks - 1}>")
        if build.cluster > 1:
            ptx.call("await_barriers")
        overlap.pass_through(variant.overlap)

        if thread < WARPGROUP:
            T.dec_max_nreg(spared)
            if warp < build.loaders:
                if T.shuffle_elect(WARP):
                    _load_all(block, count, roles[0])
            elif helped:
                _take_turns(block, count, partial(roles[2], block))
        else:
            T.inc_max_nreg((512 - spared) // build.consumers // 8 * 8)
            reader = _make_reader(block)
            if build.rehearses:  # The last consumer is idle, or should lag anyway.
                if reader.consumer == build.consumers - 1:
                    turn[0] = -1
                    ptx.call("store_vector", block.note(NOTES - 1), 0, _FAR, _FAR, 0)
            # Out of step, one consumer multiplies while the other scales or stores.
            elif reader.consumer * cut.lag > 0 and warp - 4 < readers:
                block.wait_full()
                ptx.call("dawdle", reader.consumer * cut.lag)
            _take_turns(block, opaque(count * (warp - 4 < readers)), partial(roles[1], reader))
            T.tma_store_wait(0)


@T.macro
def _load_all(block: Block, items: Expr, load: Callable[[Block, Expr], None]) -> None:
    _take_turns(block, items, partial(load, block))
    if block.build.cluster > 1:  # A block must outlive its neighbour's arrivals on its barriers.
        for_own_steps(block, block.cut.slots, lambda step: None)


@T.macro
def for_own_steps(block: Block, steps: Expr, fill: Callable[[Expr], None]) -> None:
    """Of so many steps, call `fill` with this loader's, each once its slot is free."""
    while block.own[0] < steps:
        block.wait_empty()
        fill(opaque(block.own[0]))
        block.own[0] += block.build.loaders
        advance(block, block.build.loaders)
    block.own[0] -= steps


@T.macro
def announce(block: Block, tiles: CutTiles, item: Expr) -> Corner:
    """A loader finds a tile. Its first load of it then publishes the note."""
    layer, row, column = tiles.locate(item)
    ptx.call("store_vector", block.note(block.turn[0] % NOTES), layer, row, column, 0)
    return layer, row, column


@T.macro
def announced(block: Block) -> Corner:
    """For a consumer that has multiplied the tile."""
    note = T.alloc_local((4,), "int32")
    ptx.call("load_vector", note.data, block.note(block.turn[0] % NOTES))
    layer, row, column = note[0], note[1], note[2]
    return layer, row, column


@T.macro
def load_operand(
    block: Block,
    matrix: Buffer,
    down: bool,
    sizes: tuple[Expr, Expr, int],
    corner: Corner,
    to: Expr,
) -> None:
    """`sizes` are the tile's, its box's, and how many blocks share it. `corner` is its batch, its
    place along M or N, and its place along K, which may run `down` the matrix."""
    rank, barrier = T.get_block_binding() % sizes[2], block.full(block.place[0])
    load = partial(ptx.call, f"load_box<{sizes[2] - 1}>")
    if down:
        depth = T.meta_var(BLOCK_K // sizes[2])
        panels = T.meta_var(
            ptx.tensor_map(matrix, depth, sizes[1], T.min(sizes[1] >> 4, ptx.SWIZZLED))
        )
        done = T.alloc_local((1,), "int32")
        done[0] = 0
        while done[0] < sizes[0]:
            at = to + done[0] * SWIZZLE_BYTES + rank * depth * 2 * sizes[1]
            load(panels, at, barrier, corner[1] + done[0], corner[2] + rank * depth, corner[0])
            done[0] += sizes[1]
    else:
        at, row = to + rank * sizes[1] * SWIZZLE_BYTES, corner[1] + rank * sizes[1]
        load(ptx.tensor_map(matrix, sizes[1]), at, barrier, corner[2], row, corner[0])


def stream(
    block: Block, tiles: CutTiles, corner: Corner, k_range: tuple[Expr, Expr], *others: Buffer
) -> None:
    """Load a tile's blocks of K. Any `others` are weights whose tiles lie under that of `b`."""
    cut, variant, (layer, row, column) = block.cut, tiles.variant, corner
    batch = layer if variant.batched else 0
    b_batch = T.min(layer, tiles.b.shape[0] - 1) if variant.batched else 0  # One may serve all.

    def fill(step: Expr) -> None:
        k = (k_range[0] + step) * (SWIZZLE_BYTES // tiles.a.dtype.bytes)
        T.evaluate(block.expect(cut.loaded_bytes))
        for part, b in enumerate((tiles.b, *others)):
            to = block.slot + cut.a_bytes + part * tiles.shape[1] * SWIZZLE_BYTES
            sizes = tiles.shape[1], cut.b_box, block.build.cluster
            load_operand(block, b, not variant.trans_b, sizes, (b_batch, column, k), to)
        sizes = tiles.shape[0], cut.a_box, 1
        load_operand(block, tiles.a, variant.trans_a, sizes, (batch, row, k), block.slot)

    for_own_steps(block, k_range[1], fill)


def _make_reader(block: Block) -> Reader:
    cut, start, empty = block.cut, block.start & 0x3FFFF, block.empty(0)  # Less the block's rank.
    consumer = opaque(pipeline.consumer_index())
    tall = opaque((start + cut.swapped * cut.a_bytes + consumer * BOX_BYTES) >> 4)
    wide = opaque((start + (1 - cut.swapped) * cut.a_bytes) >> 4)
    if block.build.cluster > 1:
        rank = T.get_thread_binding() % block.build.cluster
        empty = opaque(T.call_extern("int32", "address_in_block", empty, rank))
    return Reader(block, consumer, tall, wide, empty)


@T.macro
def multiply_width(reader: Reader, k_blocks: Expr, sums: Buffer, width: int) -> None:
    """One WGMMA stays in flight while the slot of the one before is freed."""
    block, last = reader.block, T.alloc_local((1,), "int32")
    last[0] = 0
    for k in rolled(k_blocks):
        block.wait_full()
        T.warpgroup_arrive()
        ptx.call(f"multiply_{width}", sums.data, *reader.operands(), k)
        T.warpgroup_commit_batch()
        T.wait_wgmma(1)
        reader.free(last[0], k > 0)
        last[0] = block.place[0]
        advance(block)
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(sums, num_regs=width // 2)
    reader.free(last[0])


def multiply(
    reader: Reader, k_blocks: Expr, sums: Buffer, loop: Callable[..., None] = multiply_width
) -> None:
    """Each width has a `loop` of its own."""
    of_width = partial(loop, reader, opaque(k_blocks), sums)
    for_value(opaque(reader.block.cut.wide), reader.block.build.widths, of_width)


@T.macro
def alloc_sums(build: Build) -> Buffer:
    sums = T.alloc_local((max(build.widths) // 2,), "float32")
    return sums
