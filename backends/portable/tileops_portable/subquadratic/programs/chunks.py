"""Where a chunk's tokens lie, in a batch or among packed sequences.

Packed sequences start anywhere, and each is cut into chunks from its own first token. The chunks
of sequence `n` are numbered from `edges[n] // chunk + n`. That leaves each sequence room, with no
table to make, though some numbers have no tokens. Edges are clamped, whatever they hold.
"""

from dataclasses import dataclass, replace
from functools import partial

import tilelang.language as T

from tileops_portable.assertions import require_each, within
from tileops_portable.language import (
    Buffer,
    Expr,
    clamped,
    divide,
    last_start,
    opaque,
    optional,
    quotient,
)
from tileops_portable.subquadratic.recurrences import Layout


@dataclass(frozen=True)
class PackedRow:
    """A chunk's first row. For a token of the next sequence, `row + i` is outside the tensors,
    where a load gives 0 and a store is dropped."""

    first: Expr
    end: Expr
    outside: Expr

    def __add__(self, i: Expr) -> Expr:
        return T.Select(self.first + i < self.end, self.first + i, self.outside)


@dataclass(frozen=True)
class Sequence:
    number: Expr
    """Its row of a state."""
    batch: Expr
    first_chunk: Expr
    chunks: Expr
    """At least 1."""
    chunk: int
    start: PackedRow | None = None

    def row(self, index: Expr) -> Expr:
        if self.start is None:
            return index * self.chunk
        first = opaque(self.start.first + (index - self.first_chunk) * self.chunk)
        T.evaluate(T.assume(first >= 0))
        return replace(self.start, first=first)


def edges_type(layout: Layout) -> Buffer:
    return optional(T.dynamic("edge_count"), layout.edges)


@dataclass(frozen=True)
class Cut:
    """A call's tokens, in chunks of one size."""

    layout: Layout
    edges: Buffer
    length: Expr
    chunk: int

    def count_sequences(self, batches: Expr) -> Expr:
        return self.edges.shape[0] - 1 if self.layout.edges else batches

    def sequence(self, number: Expr, chunks: Expr) -> Sequence:
        """`chunks` is how many a row of a batch has."""
        if not self.layout.edges:
            return Sequence(number, number, 0, chunks, self.chunk)
        first = opaque(clamped(self.edges, number, self.length))
        end = opaque(T.max(clamped(self.edges, number + 1, self.length), first))
        own = opaque(T.max(quotient(end - first + self.chunk - 1, self.chunk), 1))
        start = PackedRow(first, end, self.length)
        return Sequence(number, 0, opaque(_first_chunk(self, number)), own, self.chunk, start)

    def row(self, index: Expr) -> Expr:
        """The first of that chunk."""
        if not self.layout.edges:
            return index * self.chunk
        owner = last_start(0, self.edges.shape[0] - 2, partial(_first_chunk, self), index)
        return self.sequence(opaque(owner), None).row(index)

    def key_head(self, head: Expr, heads: Expr, k: Buffer) -> Expr:
        if not self.layout.grouped:
            return head
        found = divide(head, quotient(heads, k.shape[2]))
        T.evaluate(T.assume(found >= 0))
        return found


def _first_chunk(cut: Cut, number: Expr) -> Expr:
    """Sequence 0 starts at 0 even if its edge is bad, so that every number has an owner."""
    first = T.if_then_else(number > 0, clamped(cut.edges, number, cut.length), 0)
    return quotient(first, cut.chunk) + number


@T.macro
def assert_edges(cut: Cut, op: str | None, item: Expr) -> None:
    """By the launch's first block."""
    if False if cut.layout.edges is None else item == 0:
        for turn in T.serial(T.ceildiv(cut.edges.shape[0], T.get_thread_extent())):
            require_each(partial(_is_good, cut, turn * T.get_thread_extent()), op, "cu_seqlens")


def _is_good(cut: Cut, first: Expr, thread: Expr) -> Expr:
    place, last = first + thread, cut.edges.shape[0] - 1
    before = T.if_then_else(place == last, cut.length, clamped(cut.edges, place - 1, cut.length))
    most = T.if_then_else(place == 0, 0, cut.length)
    return T.Or(place > last, within(cut.edges[place], before, most))
