"""Move tiles between the tensors and shared memory. Loads are asynchronous, and the programs
place their own barriers."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.attention.sequences import Sequences, Span
from tileops_portable.attention.variant import head_rows
from tileops_portable.language import Buffer, Expr, quotient

PASS_CONFIGS = {"tl.enable_fast_math": True, "tl.disable_thread_storage_sync": True}
_NO_WAIT = {"parallel_async_without_async_commit_wait": True}
# Threads that copy one gathered row: few, so that each looks up few rows.
_LANES = 4

Corner = tuple[Expr, Expr, Expr]
"""A tile's batch, first row and head."""


@T.macro
def start_loading(tensor: Buffer, corner: Corner, shared: Buffer) -> None:
    T.async_copy(head_rows(tensor, *corner, shared.shape), shared)


@T.macro
def finish_loading() -> None:
    """Past this point the loads have landed, and every warp is done with the previous tile."""
    T.ptx_wait_group(0)
    T.sync_threads()


@T.macro
def zero_unused_rows(shared: Buffer, start: Expr, end: Expr) -> None:
    """Keep rows `start..end`: a weight of 0 would not cancel a NaN in the others."""
    if T.Or(start > 0, end < shared.shape[0]):
        for i, d in T.Parallel(*shared.shape):
            shared[i, d] = T.if_then_else(T.And(i >= start, i < end), shared[i, d], 0)
        T.sync_threads()


@T.macro
def store_tile(values: Buffer, shared: Buffer, tensor: Buffer, corner: Corner, rows: Expr) -> None:
    """Write a fragment's first `rows` rows, through a shared tile that is no longer needed."""
    batch, row, head = corner
    T.sync_threads()
    T.copy(values, shared[:, 0 : values.shape[1]])
    T.sync_threads()
    for i, d in T.Parallel(*values.shape):
        if i < rows:
            tensor[batch, row + i, head, d] = shared[i, d]


@dataclass(frozen=True)
class KeySource:
    """One sequence's keys and values of one head."""

    sequences: Sequences
    span: Span
    k: Buffer
    v: Buffer
    head: Expr


@T.macro
def alloc_places(rows: int) -> tuple[Buffer, Buffer]:
    """Two indices for each row of a gathered tile, held by the threads that copy the row."""
    outer = T.alloc_fragment((rows,), "int32")
    inner = T.alloc_fragment((rows,), "int32")
    T.annotate_layout(dict.fromkeys((outer, inner), _places_layout(rows)))
    return outer, inner


def _places_layout(rows: int) -> Buffer:
    at_once = T.get_thread_extent() // _LANES
    return T.Fragment(
        (rows,),
        forward_thread_fn=lambda j, lane: j % at_once * _LANES + lane,
        forward_index_fn=lambda j: j // at_once,
        replicate=_LANES,
    )


def gather(shared: Buffer) -> Any:
    """A parallel loop over a tile, whose copies to it are asynchronous and not yet committed."""
    (rows, width), at_once = map(int, shared.shape), T.get_thread_extent() // _LANES
    layout = T.Fragment(
        (rows, width),
        forward_thread_fn=lambda j, d: j % at_once * _LANES + d // 8 % _LANES,
        forward_index_fn=lambda j, d: (j // at_once * (width // 32) + d // 32) * 8 + d % 8,
    )
    return T.Parallel(rows, width, loop_layout=layout, prefer_async=True, annotations=_NO_WAIT)


@T.macro
def look_up_pages(source: KeySource, key: Expr, places: tuple[Buffer, Buffer]) -> None:
    """Note each row's page and its row in that page. Rows past the end get a page of zeros."""
    sequences, pages = source.sequences, source.k.shape[0]
    if sequences.variant.paged:
        page, row = places
        for j in T.Parallel(page.shape[0]):
            page[j] = quotient(key + j, sequences.page)
            row[j] = key + j - page[j] * sequences.page
            found = sequences.page_of(source.span.sequence, page[j], pages)
            page[j] = T.if_then_else(key + j < source.span.keys.end, found, pages)


@T.macro
def start_loading_keys(
    source: KeySource, tensor: Buffer, key: Expr, places: tuple[Buffer, Buffer], shared: Buffer
) -> None:
    if source.sequences.variant.paged:
        for j, d in gather(shared):
            shared[j, d] = tensor[places[0][j], places[1][j], source.head, d]
        T.ptx_commit_group()
    else:
        start_loading(tensor, (source.span.batch, key, source.head), shared)
