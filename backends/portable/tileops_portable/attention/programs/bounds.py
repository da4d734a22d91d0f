"""Assert that an attention call's lengths and pages are in range, with a few blocks a sequence."""

import tilelang.language as T

from tileops_portable.assertions import require, require_once, within
from tileops_portable.attention.programs.sequences import Sequences, Span
from tileops_portable.language import Buffer, Expr, divide, opaque

_ENTRIES_PER_BLOCK = 512


def blocks_per_sequence(sequences: Sequences) -> Expr:
    """The most that are of use."""
    if not sequences.variant.paged:
        return 1
    return T.ceildiv(sequences.block_table.shape[1], _ENTRIES_PER_BLOCK)


@T.macro
def assert_in_range(op: str, sequences: Sequences, behind: Expr, block: Expr, blocks: Expr) -> None:
    """Every block of a launch calls it, and there is at least one for each sequence."""
    if sequences.variant.ragged:
        available = divide(blocks, T.max(sequences.count, 1))
        parts = opaque(T.min(available, blocks_per_sequence(sequences)))
        sequence = divide(block, parts)
        if sequence < sequences.count:
            span = sequences.span(sequence)
            part = opaque(block - sequence * parts)
            if part == 0:
                _assert_lengths(op, sequences, span)
            if sequences.variant.paged:
                _assert_pages(op, sequences, span, behind, part, parts)


def _assert_lengths(op: str, sequences: Sequences, span: Span) -> None:
    variant, b, (queries, keys) = sequences.variant, span.sequence, sequences.sizes
    idle = span.queries.end <= span.queries.start
    if variant.varlen:
        require_once(_ascends(sequences.q_bounds, b, queries), op, "cu_seqlens_q")
        if not variant.paged:
            require_once(_ascends(sequences.k_bounds, b, keys), op, "cu_seqlens_k")
    else:
        if variant.q_bounds:
            require_once(within(sequences.q_bounds[b], 0, queries), op, "q_len")
        if variant.k_bounds:
            require_once(T.Or(idle, within(sequences.k_bounds[b], 0, keys)), op, "kv_start")
    if variant.kv_len:
        room = span.keys.limit - span.keys.first
        require_once(T.Or(idle, within(sequences.kv_len[b], 0, room)), op, "kv_len")


def _ascends(boundaries: Buffer, b: Expr, total: Expr) -> Expr:
    return T.And(boundaries[b] >= 0, within(boundaries[b + 1], boundaries[b], total))


@T.macro
def _assert_pages(
    op: str, sequences: Sequences, span: Span, behind: Expr, part: Expr, parts: Expr
) -> None:
    """Those that hold a key which a query sees. This block is one of `parts` that share them."""
    threads = T.get_thread_extent()
    strays = T.alloc_fragment((threads,), "int32")
    queries = span.queries.end - span.queries.start
    # The first query stands as far from the last key as from the last query.
    first = opaque(T.max(span.keys.end - queries - behind, span.keys.start))
    if T.And(queries > 0, first < span.keys.end):
        low, last = divide(first, sequences.page), divide(span.keys.end - 1, sequences.page)
        # The loads overlap only if no branch lies between them, so the assertion comes last.
        T.clear(strays)
        for turn in T.serial(divide(last - low, parts * threads) + 1):
            for t in T.Parallel(threads):
                index = low + (turn * parts + part) * threads + t
                page = sequences.block_table[span.sequence, T.min(index, last)]
                good = T.Or(index > last, within(page, 0, sequences.pages - 1))
                strays[t] += T.if_then_else(good, 0, 1)
        for t in T.Parallel(threads):
            require(strays[t] == 0, op, "block_table")
