"""The order in which blocks take tiles of queries.

Heads are taken in sections whose keys fit in L2. Under a causal mask a tile's cost changes with
its row, so cost rises in one section and falls in the next, ending on the cheapest. Cost then
changes smoothly along the order, and dealing tiles out forwards and backwards in turn cancels
its slope, with no shared counter. Lengths on the device make costs unknown; then a block draws
its next tile from a counter.
"""

import tilelang.language as T

from tileops_cuda.attention.tiling import Tiling
from tileops_portable.attention.programs.sequences import QUERIES, Sequences
from tileops_portable.language import Buffer, Expr, divide, opaque


class Schedule:
    def __init__(
        self, sequences: Sequences, q: Buffer, tiling: Tiling, section_heads: Expr
    ) -> None:
        """The heads of one tile count as one."""
        batches, length, heads, _ = q.shape
        self.heads, rows = heads // tiling.heads, tiling.queries
        self.all_heads = batches * self.heads
        varlen = sequences.variant.varlen
        self.row_tiles = sequences.slots(QUERIES, rows) if varlen else T.ceildiv(length, rows)
        self.count = self.all_heads * self.row_tiles
        self.section_heads = section_heads


@T.macro
def next_item(block: Expr, blocks: Expr, turn: Expr, counter: Buffer) -> Expr:
    """A persistent block's item for any turn after the first. Every thread of one warp calls it."""
    item = T.alloc_local((1,), "int32")
    if counter is None:
        place = T.if_then_else(turn % 2 == 0, block, blocks - 1 - block)
        item[0] = turn * blocks + place
    else:
        T.pdl_sync()  # The launch before this one zeroes the counter.
        item[0] = draw(counter, blocks)
    return item[0]


@T.macro
def draw(counter: Buffer, blocks: Expr) -> Expr:
    """The next item that no block has. Every thread of the block's first warp calls it."""
    drawn = T.alloc_local((1,), "int32")
    drawn[0] = 0
    if T.get_thread_binding() == 0:
        drawn[0] = T.atomic_add(counter[0], 1, return_prev=True)
    return opaque(T.shfl_sync(drawn[0], 0) + blocks)


@T.macro
def locate(schedule: Schedule, item: Expr) -> tuple[Expr, Expr]:
    """The item's slot among the tiles, and its head."""
    row_tiles, section_heads = opaque(schedule.row_tiles), schedule.section_heads
    section = divide(item, section_heads * row_tiles)
    first_head = opaque(section * section_heads)
    heads_here = opaque(T.min(section_heads, schedule.all_heads - first_head))
    within = opaque(item - first_head * row_tiles)
    rank = divide(within, heads_here)
    flat_head = opaque(first_head + within - rank * heads_here)
    sections_after = divide(schedule.all_heads - 1, section_heads) - section
    downwards = sections_after % 2 == 0
    row_tile = T.if_then_else(downwards, row_tiles - 1 - rank, rank)
    batch = divide(flat_head, schedule.heads)
    return opaque(batch * row_tiles + row_tile), opaque(flat_head - batch * schedule.heads)
