"""Where each sequence lies in the tensors, and which sequence a tile belongs to.

Padded, packed and paged batches differ only here. Every length is clamped as it is read.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tilelang.language as T

from tileops_portable.attention.variant import AttentionVariant
from tileops_portable.language import Buffer, Expr, clamped, divide, last_start, opaque

QUERIES, KEYS = 0, 1
Hold = Callable[[Expr], Expr]
"""What is done with each value on the way, by default to hide it from the prover."""


@dataclass(frozen=True)
class Rows:
    """A sequence's part of one axis. It uses `start..end`, and answers for the outputs of
    `first..limit`, which are 0 where it does not."""

    first: Expr
    start: Expr
    end: Expr
    limit: Expr


@dataclass(frozen=True)
class Span:
    sequence: Expr
    batch: Expr
    queries: Rows
    keys: Rows


class Sequences:
    """A packed batch has two more, numbered -1 and `count`, for the rows outside all others."""

    def __init__(
        self, variant: AttentionVariant, q: Buffer, k: Buffer, lengths: tuple[Buffer, ...]
    ) -> None:
        self.variant = variant
        self.q_bounds, self.k_bounds, self.kv_len, self.block_table = lengths
        self.count = self.q_bounds.shape[0] - 1 if variant.varlen else q.shape[0]
        self.pages, self.page = k.shape[:2]
        capacity = self.block_table.shape[1] * self.page if variant.paged else k.shape[1]
        self.sizes = (q.shape[1], capacity)

    def span(self, sequence: Expr, hold: Hold = opaque) -> Span:
        variant, (queries, keys) = self.variant, self.sizes

        def read(lengths: Buffer, dtype: str | None, default: Expr, limit: Expr) -> Expr:
            return default if dtype is None else hold(clamped(lengths, sequence, limit))

        if not variant.varlen:
            q_end = read(self.q_bounds, variant.q_bounds, queries, queries)
            k_start = read(self.k_bounds, variant.k_bounds, 0, keys)
            k_end = read(self.kv_len, variant.kv_len, keys, keys)
            return Span(
                sequence, sequence, Rows(0, 0, q_end, queries), Rows(0, k_start, k_end, keys)
            )
        real = T.And(sequence >= 0, sequence < self.count)
        q_first, q_limit = (self._edge(QUERIES, sequence + side, hold) for side in (0, 1))
        k_first, k_limit = (0, keys)
        if not variant.paged:
            k_first, k_limit = (self._edge(KEYS, sequence + side, hold) for side in (0, 1))
        length = T.min(read(self.kv_len, variant.kv_len, keys, keys), k_limit - k_first)
        q_end = hold(T.if_then_else(real, q_limit, q_first))
        k_end = hold(k_first + T.if_then_else(real, length, 0))
        return Span(
            sequence,
            0,
            Rows(q_first, q_first, q_end, q_limit),
            Rows(k_first, k_first, k_end, k_limit),
        )

    def counts(self, sequence: Expr) -> tuple[Expr, Expr, Expr]:
        """The rows that it writes, its queries and its keys. This suits a parallel loop."""
        span = self.span(sequence, hold=lambda value: value)
        queries, keys = span.queries, span.keys
        return queries.limit - queries.first, queries.end - queries.start, keys.end - keys.start

    def key_count(self, sequence: Expr) -> Expr:
        """Of a padded batch; at most 0 if it has none. Unlike `span`, it suits a parallel loop."""
        variant, keys = self.variant, self.sizes[KEYS]
        start = 0 if variant.k_bounds is None else clamped(self.k_bounds, sequence, keys)
        end = keys if variant.kv_len is None else clamped(self.kv_len, sequence, keys)
        return end - start

    def slots(self, axis: int, tile: int) -> Expr:
        """How many tiles of that size cover the axis. A packed sequence may leave one unused,
        which is what lets the host count them without reading a length."""
        if self.variant.varlen:
            return self.sizes[axis] // tile + self.count + 2
        return self.count * T.ceildiv(self.sizes[axis], tile)

    def first_slot(self, axis: int, tile: int, sequence: Expr) -> Expr:
        if self.variant.varlen:
            return opaque(self._edge(axis, sequence) // tile + sequence + 1)
        return opaque(sequence * T.ceildiv(self.sizes[axis], tile))

    def find(self, axis: int, tile: int, slot: Expr) -> tuple[Span, Expr]:
        """The slot's sequence and first row. An unused slot's row is past the sequence's limit."""
        if self.variant.varlen:
            sequence = _search(self, axis, tile, slot)
        else:
            sequence = divide(slot, T.ceildiv(self.sizes[axis], tile))
        span = self.span(sequence)
        first = (span.queries, span.keys)[axis].first
        return span, opaque(first + (slot - self.first_slot(axis, tile, sequence)) * tile)

    def _edge(self, axis: int, index: Expr, hold: Hold = opaque) -> Expr:
        bounds, size = (self.q_bounds, self.k_bounds)[axis], self.sizes[axis]
        inside = hold(clamped(bounds, index, size))
        return hold(T.if_then_else(index < 0, 0, T.if_then_else(index > self.count, size, inside)))

    def page_of(self, sequence: Expr, index: Expr, pages: Expr) -> Expr:
        return checked_page(self.block_table[sequence, index], pages)


def checked_page(entry: Expr, pages: Expr) -> Expr:
    """A page's number in the pool; a bad one becomes `pages`, where every read gives 0."""
    good = T.And(entry >= 0, entry < T.cast(pages, entry.dtype))
    return T.if_then_else(good, T.cast(entry, "int32"), pages)


def _search(sequences: Sequences, axis: int, tile: int, slot: Expr) -> Expr:
    """The last sequence that starts at or before the slot."""
    return last_start(-1, sequences.count, partial(sequences.first_slot, axis, tile), slot)
