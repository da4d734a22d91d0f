"""Gather 64 rows with one warpgroup, in few instructions: each thread works out a row's address
once, and copies its vector of every panel. TileLang's own copy would redo it for each vector."""

from typing import Any

import tilelang.language as T

from tileops_cuda.hopper.pipeline import MISSING, WARPGROUP, Ring
from tileops_portable.attention.shares import Share
from tileops_portable.attention.transfers import Team, alloc_places
from tileops_portable.language import Buffer, Expr
from tileops_portable.latent import keys as gathering
from tileops_portable.latent.keys import LANES, Keys
from tileops_portable.latent.variant import CODES, PANEL

BLOCK = 64
"""Rows in a tile of queries, and keys in a block."""
Parts = tuple[tuple[Ring, range], ...]
"""Ranges of a block's channels, each with barriers of its own."""

_TEAM = Team(WARPGROUP, LANES)


def _rows_and_lanes() -> Any:
    at_once = WARPGROUP // LANES
    layout = T.Fragment(
        (BLOCK, LANES),
        forward_thread_fn=lambda j, lane: j % at_once * LANES + lane,
        forward_index_fn=lambda j, lane: j // at_once,
    )
    return T.Parallel(BLOCK, LANES, loop_layout=layout)


def _offset(tensor: Buffer, row: tuple[Expr, ...], lane: Expr, present: Expr) -> Expr:
    """Of the lane's first vector, in bytes. A missing row is read as zeros."""
    element = sum(index * stride for index, stride in zip(row, tensor.strides, strict=False))
    return T.if_then_else(present, (element + lane * 8) * tensor.dtype.bytes, T.int64(MISSING))


@T.macro
def _start_copying(
    tensor: Buffer, offsets: Buffer, shared: Buffer, slot: tuple[Expr, ...], columns: range
) -> None:
    for j, lane in _rows_and_lanes():
        for column in tuple(columns[::PANEL]):
            to = T.meta_var(T.address_of(shared[(*slot, j, column + lane * 8)]))
            T.call_extern("handle", "copy_vector", to, tensor.data, offsets[j, lane], 2 * column)


@T.macro
def load_queries(share: Share, q: Buffer, shared: Buffer, ring: Ring, turn: Expr) -> None:
    offsets = T.alloc_fragment((BLOCK, LANES), "int64")
    for i, lane in _rows_and_lanes():
        query = share.worker.query(i)
        row = (share.span.batch, query, share.worker.head(i, query))
        offsets[i, lane] = _offset(q, row, lane, query < q.shape[1])
    ring.wait_empty(turn)
    _start_copying(q, offsets, shared, (), range(int(shared.shape[1])))
    ring.commit_copies(turn)


@T.macro
def load_keys(keys: Keys, share: Share, key: Expr, slots: Buffer, parts: Parts, step: Expr) -> None:
    page, row = alloc_places(BLOCK, _TEAM)
    gathering.look_up(keys, share, key, (page, row))
    if keys.variant.packed:
        for ring, columns in parts:
            _unpack(keys, page, slots, columns, ring, step)
    else:
        offsets = T.alloc_fragment((BLOCK, LANES), "int64")
        for j, lane in _rows_and_lanes():
            present = page[j] < keys.cache.shape[0]
            offsets[j, lane] = _offset(keys.cache, (page[j], row[j]), lane, present)
        for ring, columns in parts:
            ring.wait_empty(step)
            _start_copying(keys.cache, offsets, slots, (ring.slot(step),), columns)
            ring.commit_copies(step)


@T.macro
def _unpack(
    keys: Keys, page: Buffer, slots: Buffer, columns: range, ring: Ring, step: Expr
) -> None:
    if columns.start == CODES:
        ring.wait_empty(step)
        gathering.copy_rotary(keys, page, slots, ring.slot(step), _TEAM)
    else:
        codes = gathering.read_codes(keys, page, columns, _TEAM)
        ring.wait_empty(step)
        gathering.write_scaled(keys, page, codes, (slots, ring.slot(step), columns.start), _TEAM)
    T.fence_proxy_async()
    ring.commit(step)
