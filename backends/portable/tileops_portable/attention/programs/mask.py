"""Which keys a query sees. `causal` and windows are one rule: a reach behind and a reach ahead."""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs.sequences import Span
from tileops_portable.language import Buffer, Expr, opaque

Reach = tuple[Expr, Expr]


@dataclass(frozen=True)
class QueryTile:
    """A tile of queries and the blocks of keys that it walks, from the first that it sees."""

    SIZE = 7

    blocks: Expr
    """At least one, so that a tile with no key takes the same path as any other."""
    owned_rows: Expr
    """How many of its rows it writes; none, in an unused slot."""
    live_rows: Expr
    """The rows after these are padding."""
    first_key: Expr
    key_end: Expr
    """Memory from here on may hold anything."""
    low: Expr
    high: Expr
    """Query `i` sees the keys `low + i <= j < high + i`."""

    def values(self) -> tuple[Expr, ...]:
        return tuple(vars(self).values())


def query_tile(
    span: Span, reach: Reach, row: Expr, rows: Expr, block_n: int, align: int = 1
) -> QueryTile:
    """With `align`, blocks start on a multiple of it, and so may start before the first key."""
    position = span.keys.end - span.queries.end + row
    live_rows = opaque(T.min(span.queries.end - row, rows))
    low, high = opaque(position - reach[0]), opaque(position + reach[1] + 1)
    first_key = opaque(T.max(span.keys.start, low) // align * align)
    seen = T.if_then_else(live_rows > 0, T.min(span.keys.end, high + live_rows - 1) - first_key, 0)
    blocks = opaque(T.ceildiv(T.max(seen, 1), block_n))
    owned_rows = opaque(T.min(span.queries.limit - row, rows))
    return QueryTile(blocks, owned_rows, live_rows, first_key, span.keys.end, low, high)


def hides_any_key(tile: QueryTile, key: Expr, columns: Expr) -> Expr:
    """Of the block at `key`, from any query of the tile."""
    return T.Or(key + columns > T.min(tile.high, tile.key_end), key < tile.low + tile.live_rows - 1)


@T.macro
def mask_keys(tile: QueryTile, scores: Buffer, key: Expr, hidden: Expr, queries: Buffer) -> None:
    """Give the value `hidden` to the pairs of the block at `key` that the mask hides. Most blocks
    have none. `queries` holds each row's query, or is None where row `i` is query `i`."""
    rows, columns = scores.shape
    if key + columns > T.min(tile.high, tile.key_end):
        for i, j in T.Parallel(rows, columns):
            end = T.min(tile.high + (i if queries is None else queries[i]), tile.key_end) - key
            scores[i, j] = T.if_then_else(j < end, scores[i, j], hidden)
    if key < tile.low + tile.live_rows - 1:
        for i, j in T.Parallel(rows, columns):
            start = tile.low + (i if queries is None else queries[i]) - key
            scores[i, j] = T.if_then_else(j >= start, scores[i, j], hidden)


@dataclass(frozen=True)
class KeyTile:
    """A tile of keys and the blocks of queries that see it: the backward pass's view."""

    owned_rows: Expr
    live_start: Expr
    live_end: Expr
    """The rows that the sequence uses."""
    first_block: Expr
    """Counted from the sequence's first query."""
    blocks: Expr
    low: Expr
    high: Expr
    """Key `j` is seen by the queries `low + j <= i < high + j`."""


def key_tile(span: Span, reach: Reach, key: Expr, rows: int, block_m: int) -> KeyTile:
    queries, keys = span.queries, span.keys
    position = queries.end - keys.end + key
    low, high = opaque(position - reach[1]), opaque(position + reach[0] + 1)
    live_start, live_end = opaque(T.max(keys.start - key, 0)), opaque(T.min(keys.end - key, rows))
    first = opaque(T.max(low + live_start, queries.start) - queries.start)
    end = opaque(T.min(high + live_end - 1, queries.end) - queries.start)
    seen = T.And(live_start < live_end, first < end)
    blocks = opaque(T.if_then_else(seen, T.ceildiv(end, block_m) - first // block_m, 0))
    owned_rows = opaque(T.min(keys.limit - key, rows))
    return KeyTile(owned_rows, live_start, live_end, opaque(first // block_m), blocks, low, high)


def hides_any_query(tile: KeyTile, shape: tuple[int, int], row: Expr) -> Expr:
    """Of a block of `[key, query]` pairs whose first query is `row`. Most blocks hide none."""
    keys, queries = shape
    crossed = T.Or(row < tile.low + keys - 1, row + queries > tile.high)
    return T.Or(crossed, tile.live_end - tile.live_start < keys)


@T.macro
def mask_queries(tile: KeyTile, weights: Buffer, row: Expr) -> None:
    """Zero the hidden pairs of such a block."""
    keys, queries = weights.shape
    for j, i in T.Parallel(keys, queries):
        live = T.And(j >= tile.live_start, j < tile.live_end)
        start = T.if_then_else(live, tile.low + j - row, queries)
        seen = T.And(i >= start, i < tile.high + j - row)
        weights[j, i] = T.if_then_else(seen, weights[j, i], T.float32(0))
