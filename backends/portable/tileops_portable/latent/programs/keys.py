"""Gather blocks of latent keys into shared memory. A key that the sequence does not have becomes
zeros, so nothing that it may hold reaches a result."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs.sequences import Sequences
from tileops_portable.attention.programs.shares import Share
from tileops_portable.attention.programs.transfers import Team
from tileops_portable.language import Buffer, Expr, copy_layout, quotient
from tileops_portable.latent.attention import CODES, ROTARY, SCALED_CHANNELS, LatentVariant

LANES = 8
"""Threads that copy one row: together they read a whole line of the cache."""

Places = tuple[Buffer, Buffer]
"""Each key's page, and its row in that."""
Destination = tuple[Buffer, Expr, int]
"""Slots in shared memory, one of them, and a column."""


@dataclass(frozen=True)
class Keys:
    variant: LatentVariant
    sequences: Sequences
    cache: Buffer
    scales: Buffer
    rotary: Buffer


@T.macro
def look_up(keys: Keys, share: Share, key: Expr, places: Places) -> None:
    page, row = places
    sequences, pages = keys.sequences, keys.cache.shape[0]
    for j in T.Parallel(page.shape[0]):
        if keys.variant.sparse:
            page[j] = sequences.page_of(share.span.batch, key + j, pages)
            row[j] = 0
        elif sequences.variant.paged:
            page[j] = quotient(key + j, sequences.page)
            row[j] = key + j - page[j] * sequences.page
            page[j] = sequences.page_of(share.span.batch, page[j], pages)
        else:
            page[j] = share.span.batch
            row[j] = key + j
        page[j] = T.if_then_else(key + j < share.tile.key_end, page[j], pages)


def _rows_of(rows: int, width: int, team: Team) -> Any:
    return T.Parallel(rows, width, loop_layout=copy_layout((rows, width), LANES, team.threads))


@T.macro
def read_codes(keys: Keys, page: Buffer, columns: range, team: Team) -> tuple[Buffer, Buffer]:
    """Bring FP8 channels of a packed cache, whose pages hold one key each, to registers."""
    rows, pages = page.shape[0], keys.cache.shape[0]
    codes = T.alloc_fragment((rows, len(columns)), keys.cache.dtype)
    scales = T.alloc_fragment((rows, len(columns) // SCALED_CHANNELS), "float32")
    T.assume(T.And(pages > 0, keys.cache.shape[1] > 0))
    for j in T.Parallel(rows):
        for part in T.vectorized(scales.shape[1]):
            scales[j, part] = keys.scales[page[j], 0, columns.start // SCALED_CHANNELS + part]
    # A missing key reads the last one instead: a guarded load would take FP8 apart byte by byte.
    for j, d in _rows_of(rows, len(columns), team):
        codes[j, d] = keys.cache[T.min(T.max(page[j], 0), pages - 1), 0, columns.start + d]
    return codes, scales


@T.macro
def write_scaled(
    keys: Keys, page: Buffer, read: tuple[Buffer, Buffer], to: Destination, team: Team
) -> None:
    (codes, scales), (slots, slot, column) = read, to
    for j, d in _rows_of(codes.shape[0], codes.shape[1], team):
        slots[slot, j, column + d] = (
            T.cast(codes[j, d], "float32") * scales[j, d // SCALED_CHANNELS]
        )
    for j, d in _rows_of(codes.shape[0], codes.shape[1], team):
        if page[j] == keys.cache.shape[0]:
            slots[slot, j, column + d] = 0


@T.macro
def copy_rotary(keys: Keys, page: Buffer, slots: Buffer, slot: Expr, team: Team) -> None:
    for j, d in _rows_of(page.shape[0], ROTARY, team):
        slots[slot, j, CODES + d] = keys.rotary[page[j], 0, d]


@T.macro
def find_ignored(keys: Keys, share: Share, key: Expr, pages: Buffer) -> None:
    """For `hide_ignored`; apart from it, so that the loads can overlap a product."""
    if keys.variant.sparse:
        for j in T.Parallel(pages.shape[0]):
            pages[j] = keys.sequences.page_of(share.span.batch, key + j, keys.cache.shape[0])


@T.macro
def hide_ignored(keys: Keys, pages: Buffer, scores: Buffer) -> None:
    """An index outside the cache takes no part in the softmax."""
    if keys.variant.sparse:
        for i, j in T.Parallel(*scores.shape):
            inside = pages[j] < keys.cache.shape[0]
            scores[i, j] = T.if_then_else(inside, scores[i, j], -T.infinity("float32"))
