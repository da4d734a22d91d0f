"""Move tiles between the tensors and shared memory. Loads are asynchronous, and the programs
place their own barriers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilelang.language as T

from tileops_portable.attention.programs.sequences import Sequences, Span
from tileops_portable.attention.variant import tile_width
from tileops_portable.language import QUICK_PROVER, Buffer, Expr, copy_layout, opaque, quotient

PASS_CONFIGS = {**QUICK_PROVER, "tl.enable_fast_math": True, "tl.disable_thread_storage_sync": True}
NO_WAIT = {"parallel_async_without_async_commit_wait": True}
_BAND = 8

Corner = tuple[Expr, Expr, Expr]
"""A tile's batch, first row and head."""


class Team(NamedTuple):
    """The threads that gather a tile: the block's first so many, and `lanes` of them to a row."""

    threads: int
    lanes: int | None


def _whole_block(lanes: int | None = 4) -> Team:
    """By default few lanes, so that each thread looks up few rows."""
    return Team(T.get_thread_extent(), lanes)


@T.macro
def start_loading(
    tensor: Buffer, corner: Corner, shared: Buffer, first: Expr = 0, width: int | None = None
) -> None:
    """All channels, or so many from the `first`."""
    batch, row, head = corner
    columns = T.meta_var(tile_width(int(tensor.shape[3])) if width is None else width)
    # TileLang's copy of a whole row of 256 channels is not asynchronous.
    panel = T.meta_var(columns if columns % 256 else 64)
    for left in tuple(range(0, columns, panel)):
        for i, d in gather((shared.shape[0], panel), _whole_block(None)):
            shared[i, left + d] = tensor[batch, row + i, head, first + left + d]
    T.ptx_commit_group()


@T.macro
def finish_loading(in_flight: int = 0) -> None:
    """Past this point the loads have landed, and every warp is done with the previous tile."""
    T.ptx_wait_group(in_flight)
    T.sync_threads()


@T.macro
def widen(codes: Buffer, shared: Buffer) -> None:
    """From a tile of FP8 that has landed, if there is one."""
    if codes is not None:
        for i, d in T.Parallel(*shared.shape, loop_layout=copy_layout(shared.shape)):
            shared[i, d] = T.cast(codes[i, d], "float32")
        T.sync_threads()


@T.macro
def zero_unused_rows(shared: Buffer, start: Expr, end: Expr) -> None:
    """Keep rows `start..end`: a weight of 0 would not cancel a NaN in the others."""
    rows, width = shared.shape
    if T.Or(start > 0, end < rows):
        # Loops of a fixed length would be unrolled, and their addresses kept in registers.
        first = opaque(T.if_then_else(start > 0, 0, T.max(end, 0) // _BAND))
        for band in T.serial(first, rows // _BAND):
            for i, d in T.Parallel(_BAND, width):
                if T.Or(band * _BAND + i < start, band * _BAND + i >= end):
                    shared[band * _BAND + i, d] = 0
        T.sync_threads()


@T.macro
def store_tile(
    values: Buffer, shared: Buffer, tensor: Buffer, corner: Corner, rows: Expr, first: Expr = 0
) -> None:
    """Write a fragment's first `rows` rows, through a shared tile that is no longer needed."""
    batch, row, head = corner
    T.sync_threads()
    T.copy(values, shared[:, 0 : values.shape[1]])
    T.sync_threads()
    for i, d in T.Parallel(*values.shape, loop_layout=copy_layout(values.shape)):
        if i < rows:
            tensor[batch, row + i, head, first + d] = shared[i, d]


@dataclass(frozen=True)
class KeySource:
    """One sequence's keys and values of one head."""

    sequences: Sequences
    span: Span
    k: Buffer
    v: Buffer
    head: Expr


@T.macro
def alloc_places(rows: int, team: Team | None = None) -> tuple[Buffer, Buffer]:
    """Two indices for each row of a gathered tile, held by the threads that copy the row."""
    outer = T.alloc_fragment((rows,), "int32")
    inner = T.alloc_fragment((rows,), "int32")
    T.annotate_layout(dict.fromkeys((outer, inner), _places_layout(rows, team)))
    return outer, inner


def _places_layout(rows: int, team: Team | None) -> Buffer:
    threads, lanes = team or _whole_block()
    assert lanes
    at_once = threads // lanes
    return T.Fragment(
        (rows,),
        forward_thread_fn=lambda j, lane: j % at_once * lanes + lane,
        forward_index_fn=lambda j: j // at_once,
        replicate=lanes,
    )


def gather(shape: tuple[int, int], team: Team | None = None) -> Any:
    """A parallel loop over a tile, whose copies to it are asynchronous and not yet committed."""
    threads, lanes = team or _whole_block()
    layout = copy_layout(shape, lanes, threads)
    return T.Parallel(*shape, loop_layout=layout, prefer_async=True, annotations=NO_WAIT)


@T.macro
def alloc_page_places(source: KeySource, rows: int) -> tuple[Buffer, Buffer] | None:
    """A page and a row in it, for each piece of a block of keys."""
    variant = source.sequences.variant
    places = None
    if variant.paged and variant.piece == 1:
        places = alloc_places(rows)
    elif variant.paged:
        page = T.alloc_local((rows // variant.piece,), "int32")
        row = T.alloc_local((rows // variant.piece,), "int32")
        places = (page, row)
    return places


@T.macro
def look_up_pages(source: KeySource, key: Expr, places: tuple[Buffer, Buffer]) -> None:
    sequences, piece = source.sequences, source.sequences.variant.piece
    if sequences.variant.paged:
        page, row = places
        for j in T.Parallel(page.shape[0]) if piece == 1 else T.unroll(page.shape[0]):
            page[j] = quotient(key + j * piece, sequences.page)
            row[j] = key + j * piece - page[j] * sequences.page
            page[j] = sequences.page_of(source.span.sequence, page[j], source.k.shape[0])


@T.macro
def start_loading_keys(
    source: KeySource, tensor: Buffer, key: Expr, places: tuple[Buffer, Buffer], shared: Buffer
) -> None:
    variant, (rows, width) = source.sequences.variant, shared.shape
    if not variant.paged:
        start_loading(tensor, (source.span.batch, key, source.head), shared)
    elif variant.piece == 1:
        for j, d in gather(shared.shape):
            shared[j, d] = tensor[places[0][j], places[1][j], source.head, d]
        T.ptx_commit_group()
    else:
        for part in T.unroll(rows // variant.piece):
            page, row = opaque(places[0][part]), opaque(places[1][part])
            T.assume(T.And(page >= 0, row >= 0))
            T.assume(row + variant.piece <= tensor.shape[1])
            for j, d in gather((variant.piece, width), _whole_block(None)):
                shared[part * variant.piece + j, d] = tensor[page, row + j, source.head, d]
        T.ptx_commit_group()
