"""The order in which persistent blocks take tiles of queries, balanced with no shared counter.

Heads are taken in sections whose keys fit in L2. Under a causal mask a tile's cost grows with
its row, so rows go up in one section and down in the next, ending on the cheapest. Cost then
changes smoothly along the order, and dealing tiles out forwards and backwards in turn cancels
its slope.
"""

import tilelang.language as T

from tileops_portable.language import Buffer, Expr, divide, opaque


class QueryTiles:
    def __init__(self, q: Buffer, k: Buffer, rows: int, blocks: Expr, section_heads: Expr) -> None:
        batches, queries, self.heads, _ = q.shape
        self.kv_heads = k.shape[2]
        self.all_heads = batches * self.heads
        self.rows = rows
        self.row_tiles = T.ceildiv(queries, rows)
        self.blocks = blocks
        self.section_heads = section_heads

    def turns(self, block: Expr) -> Expr:
        """How many tiles this block takes."""
        count = self.all_heads * self.row_tiles
        rounds = divide(count, self.blocks)
        return opaque(rounds + T.if_then_else(self.item(block, rounds) < count, 1, 0))

    def item(self, block: Expr, turn: Expr) -> Expr:
        return opaque(
            turn * self.blocks + T.if_then_else(turn % 2 == 0, block, self.blocks - 1 - block)
        )

    def locate(self, block: Expr, turn: Expr) -> tuple[Expr, ...]:
        """The tile's batch, head, key head and first row."""
        return tuple(_locate(self, self.item(block, turn)))


@T.macro
def _locate(tiles: QueryTiles, item: Expr) -> tuple[Expr, ...]:
    section = divide(item, tiles.section_heads * tiles.row_tiles)
    first_head = opaque(section * tiles.section_heads)
    heads_here = opaque(T.min(tiles.section_heads, tiles.all_heads - first_head))
    within = opaque(item - first_head * tiles.row_tiles)
    rank = divide(within, heads_here)
    flat_head = opaque(first_head + within - rank * heads_here)
    sections_after = divide(tiles.all_heads - 1, tiles.section_heads) - section
    row_tile = opaque(T.if_then_else(sections_after % 2 == 0, tiles.row_tiles - 1 - rank, rank))
    batch = divide(flat_head, tiles.heads)
    head = opaque(flat_head - batch * tiles.heads)
    return batch, head, divide(head, divide(tiles.heads, tiles.kv_heads)), row_tile * tiles.rows
