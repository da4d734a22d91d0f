"""Bring 16-bit latent keys and queries into shared memory.

A block of keys that lies in one page comes by TMA. Other rows are gathered by one warpgroup, in few
instructions: each thread works out a row's address once, and copies its vector of every panel.
TileLang's own copy would redo it for each vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_cuda.hopper import WARPGROUP
from tileops_cuda.latent.attention import BLOCK
from tileops_cuda.pipeline import Ring, row_offset
from tileops_portable.attention.programs.shares import Share
from tileops_portable.attention.programs.transfers import Team, alloc_places
from tileops_portable.language import Buffer, Expr, divide, opaque
from tileops_portable.latent.attention import PANEL
from tileops_portable.latent.programs import keys as gathering
from tileops_portable.latent.programs.keys import LANES, Keys

_TEAM = Team(WARPGROUP, LANES)


@dataclass(frozen=True)
class Part:
    """Some channels of a block of keys, and their turn in a ring of slots."""

    columns: range
    slots: Buffer
    ring: Ring
    step: Expr

    @property
    def slot(self) -> Expr:
        return self.ring.slot(self.step)

    def tile(self) -> Buffer:
        return self.slots[self.slot, :, :]


def _rows_and_lanes() -> Any:
    at_once = WARPGROUP // LANES
    layout = T.Fragment(
        (BLOCK, LANES),
        forward_thread_fn=lambda j, lane: j % at_once * LANES + lane,
        forward_index_fn=lambda j, lane: j // at_once,
    )
    return T.Parallel(BLOCK, LANES, loop_layout=layout)


@T.macro
def _gather(tensor: Buffer, offsets: Buffer, parts: Sequence[Part]) -> None:
    for part in tuple(parts):
        part.ring.wait_empty(part.step)
        slot = T.meta_var((part.slot,) if part.ring.slots > 1 else ())
        for j, lane in _rows_and_lanes():
            for column in tuple(range(0, len(part.columns), PANEL)):
                to = T.meta_var(T.address_of(part.slots[(*slot, j, column + lane * 8)]))
                source = T.meta_var((tensor.data, offsets[j, lane], 2 * part.columns[column]))
                T.call_extern("handle", "copy_vector", to, *source)
        part.ring.commit_copies(part.step)


@T.macro
def gather_queries(share: Share, q: Buffer, parts: Sequence[Part]) -> None:
    offsets = T.alloc_fragment((BLOCK, LANES), "int64")
    for i, lane in _rows_and_lanes():
        query = share.worker.query(i)
        row = (share.span.batch, query, share.worker.head(i, query))
        offsets[i, lane] = row_offset(q, row, query < q.shape[1], lane * 8)
    _gather(q, offsets, parts)


@T.macro
def stream_keys(keys: Keys, share: Share, key: Expr, parts: Sequence[Part]) -> None:
    """Rows past the sequence's end arrive as they are."""
    page, row = _locate(keys, share, key)
    for part in tuple(parts):
        part.ring.wait_empty(part.step)
        for column in tuple(part.columns[::PANEL]):
            to = T.meta_var(column - part.columns.start)
            T.tma_copy(
                keys.cache[page, row : row + BLOCK, column : column + PANEL],
                part.slots[part.slot, :, to : to + PANEL],
                barrier=part.ring.barrier(part.step),
            )
        part.ring.commit(part.step)


def _locate(keys: Keys, share: Share, key: Expr) -> tuple[Expr, Expr]:
    sequences = keys.sequences
    if not sequences.variant.paged:
        return opaque(share.span.batch), opaque(key)
    index = divide(key, sequences.page)
    page = sequences.page_of(share.span.batch, index, keys.cache.shape[0])
    return opaque(page), opaque(key - index * sequences.page)


@T.macro
def gather_keys(keys: Keys, share: Share, key: Expr, parts: Sequence[Part]) -> None:
    page, row = alloc_places(BLOCK, _TEAM)
    offsets = T.alloc_fragment((BLOCK, LANES), "int64")
    gathering.look_up(keys, share, key, (page, row))
    for j, lane in _rows_and_lanes():
        present = page[j] < keys.cache.shape[0]
        offsets[j, lane] = row_offset(keys.cache, (page[j], row[j]), present, lane * 8)
    _gather(keys.cache, offsets, parts)
