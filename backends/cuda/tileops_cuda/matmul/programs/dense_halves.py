"""How the two blocks of a cluster add up a tile, when each has multiplied half of K.

A call with few tiles and a long K so has half as many steps, and needs no second launch.
Consumer `r` of block `r` finishes its rows. The same consumer of the other block writes its sums
straight into this one's shared memory.
"""

from collections.abc import Callable

import tilelang.language as T

from tileops_cuda.hopper import WARP, WARPGROUP
from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.programs.dense_block import JOINED, Reader
from tileops_cuda.matmul.tiles import SUM_BYTES
from tileops_portable.authoring import VECTOR_BYTES
from tileops_portable.language import Buffer, Expr, opaque


def _place(reader: Reader, vector: Expr) -> Expr:
    thread = T.get_thread_binding() % WARPGROUP
    return reader.block.joining + (vector * WARPGROUP + thread) * VECTOR_BYTES


def _in_neighbour(reader: Reader, address: Expr) -> Expr:
    return opaque(T.call_extern("int32", "address_in_block", address, 1 - reader.block.rank))


@T.macro
def _send(reader: Reader, sums: Buffer) -> None:
    block = reader.block
    to = _in_neighbour(reader, _place(reader, 0))
    arrived = _in_neighbour(reader, block.full(JOINED))
    if block.turn[0] == 0:
        ptx.call("await_barriers")
    for i in T.unroll(sums.shape[0] // 4):
        if 8 * i < block.cut.wide:
            ptx.call("send_vector", sums.data, i, to + i * WARPGROUP * VECTOR_BYTES, arrived)
    ptx.call("await_lap", block.empty(JOINED), block.turn[0] & 1)  # Until they have been read.


@T.macro
def _receive(reader: Reader, sums: Buffer, finish: Callable[[Buffer], None]) -> None:
    """The total gets registers of its own, or ptxas would serialise the WGMMAs."""
    block, whole = reader.block, T.alloc_local(sums.shape, "float32")
    if T.shuffle_elect(WARPGROUP):
        ptx.call("expect_bytes", block.full(JOINED), block.cut.wide * SUM_BYTES)
    ptx.call("await_neighbour", block.full(JOINED), block.turn[0] & 1)
    for i in T.unroll(sums.shape[0] // 4):
        ptx.call("load_vector", T.address_of(whole[4 * i]), _place(reader, i))
    for i in T.unroll(sums.shape[0]):
        whole[i] += sums[i]
    finish(whole)
    T.sync_warp()
    read = _in_neighbour(reader, block.empty(JOINED))
    ptx.call("arrive_if<1>", T.get_thread_binding() % WARP == 0, read)


@T.macro
def with_whole_sums(reader: Reader, sums: Buffer, finish: Callable[[Buffer], None]) -> None:
    """Call `finish` with the sums over all of K, in the consumers that have them."""
    if not reader.block.build.halves:
        finish(sums)
    elif reader.consumer == reader.block.rank:
        _receive(reader, sums, finish)
    else:
        _send(reader, sums)
