"""Gather blocks of latent keys into shared memory. A key that the sequence does not have becomes
zeros, so nothing that it may hold reaches a result."""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.sequences import Sequences
from tileops_portable.attention.shares import Share
from tileops_portable.attention.transfers import Team, gather
from tileops_portable.language import Buffer, Expr, copy_layout, quotient
from tileops_portable.latent.variant import CODES, ROTARY, SCALED_CHANNELS, SCALES, LatentVariant

LANES = 8
"""Threads that copy one row: together they read a whole line of the cache."""

Places = tuple[Buffer, Buffer]
"""Each key's page, and its row in that."""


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


@T.macro
def start_copying(
    keys: Keys, places: Places, slots: Buffer, slot: Expr, columns: range, team: Team
) -> None:
    """Of a cache that is not packed. The copies are not committed."""
    for j, d in gather((slots.shape[1], len(columns)), team):
        slots[slot, j, columns.start + d] = keys.cache[
            places[0][j], places[1][j], columns.start + d
        ]


@T.macro
def read_packed(keys: Keys, places: Places, team: Team) -> tuple[Buffer, ...]:
    """Bring a block to registers, for `write_unpacked`."""
    page, row = places
    rows = page.shape[0]
    codes = T.alloc_fragment((rows, CODES), keys.cache.dtype)
    scales = T.alloc_fragment((rows, SCALES), "float32")
    rotary = T.alloc_fragment((rows, ROTARY), keys.rotary.dtype)
    T.annotate_layout({t: copy_layout(t.shape, LANES, team.threads) for t in (codes, rotary)})
    for j, d in T.Parallel(rows, CODES):
        codes[j, d] = keys.cache[page[j], row[j], d]
    for j in T.Parallel(rows):
        for part in T.vectorized(SCALES):
            scales[j, part] = keys.scales[page[j], row[j], part]
    for j, d in T.Parallel(rows, ROTARY):
        rotary[j, d] = keys.rotary[page[j], row[j], d]
    return codes, scales, rotary


@T.macro
def write_unpacked(block: tuple[Buffer, ...], slots: Buffer, slot: Expr) -> None:
    codes, scales, rotary = block
    for j, d in T.Parallel(*codes.shape):
        slots[slot, j, d] = T.cast(codes[j, d], "float32") * scales[j, d // SCALED_CHANNELS]
    for j, d in T.Parallel(*rotary.shape):
        slots[slot, j, CODES + d] = T.cast(rotary[j, d], "float32")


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
