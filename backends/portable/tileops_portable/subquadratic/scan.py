"""Linear attention and the gated delta rule, a chunk of tokens at a time.

Memory is the bound: each token is read once, and the state stays in registers. A block owns some
value channels of one head and walks its chunks, while the next chunk loads. It holds the state and
the output transposed, with 16 value channels to a warp. Each is then the left operand of every
product that it enters, and only the chunk's own scores pass between warps.

Backwards in time, with other tensors in the three roles, the same scan gives the gradients. The
delta rule first replaces the chunk's values with their corrections (`corrections.py`).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilelang.language as T

from tileops_portable.attention import transfers
from tileops_portable.attention.forward import BY_ROWS
from tileops_portable.attention.variant import ALIGN
from tileops_portable.language import (
    Buffer,
    Expr,
    assume_aligned,
    copy_layout,
    in_vectors,
    opaque,
    optional,
    strided,
    warp_size,
)
from tileops_portable.subquadratic.corrections import mixes_type
from tileops_portable.subquadratic.decays import LOG, PLANES, SINCE_START, UNTIL_END, decays_type
from tileops_portable.subquadratic.tiles import Place, sequence_types, split, start_loading

_PADDING = 8  # Spreads a column of values over the banks of shared memory.


class Tiling(NamedTuple):
    chunk: int
    block_v: int
    stages: int

    def shared_bytes(self, width: int, delta: bool) -> int:
        row = 2 * width + self.block_v + _PADDING + delta * self.chunk + 2 * len(PLANES)
        return 2 * self.chunk * (self.stages * row + self.chunk) + 1024


@dataclass(frozen=True)
class _Operands:
    """The tensors, or their slots in shared memory. Only the delta rule has `mixes`."""

    q: Buffer
    k: Buffer
    v: Buffer
    decays: Buffer
    mixes: Buffer


@T.macro
def _alloc_slots(dtype: str, width: int, tiling: Tiling, delta: bool) -> _Operands:
    chunk, block_v, stages = tiling
    q_shared = T.alloc_shared((stages, chunk, width), dtype)
    k_shared = T.alloc_shared((stages, chunk, width), dtype)
    v_shared = T.alloc_shared((stages, chunk, block_v + _PADDING), dtype)
    decays_shared = T.alloc_shared((stages, len(PLANES) * chunk), "float32")
    mixes_shared = T.alloc_shared((stages, chunk, chunk), dtype) if delta else None
    return _Operands(q_shared, k_shared, v_shared, decays_shared, mixes_shared)


@T.macro
def _start_loading_chunk(tensors: _Operands, place: Place, slots: _Operands, slot: Expr) -> None:
    batch, index, head, channel = place
    chunk, block_v = slots.v.shape[1], slots.v.shape[2] - _PADDING
    T.assume(index >= 0)
    start_loading(tensors.q, (batch, index * chunk, head, 0), slots.q, slot)
    start_loading(tensors.k, (batch, index * chunk, head, 0), slots.k, slot)
    start_loading(tensors.v, (batch, index * chunk, head, channel), slots.v, slot, int(block_v))
    if tensors.mixes is not None:
        start_loading(tensors.mixes, (batch, index * chunk, head, 0), slots.mixes, slot)
    for i in T.Parallel(slots.decays.shape[1], prefer_async=True, annotations=transfers._NO_WAIT):
        slots.decays[slot, i] = tensors.decays[batch, head, index, i]
    T.ptx_commit_group()


@T.macro
def _weigh_pairs(slots: _Operands, slot: Expr, sign: Expr, scale: Expr, weights: Buffer) -> None:
    """What each token of the chunk reads of each one's value. `sign` is -1 backwards in time."""
    chunk = weights.shape[0]
    scores = T.alloc_fragment((chunk, chunk), "float32")
    T.gemm(slots.q[slot, :, :], slots.k[slot, :, :], scores, False, True, clear_accum=True)
    for i, j in T.Parallel(chunk, chunk):
        log = slots.decays[slot, LOG * chunk + i] - slots.decays[slot, LOG * chunk + j]
        weight = scores[i, j] * scale * T.exp2(log * T.cast(sign, "float32"))
        scores[i, j] = T.if_then_else(i * sign >= j * sign, weight, T.float32(0))
    T.copy(scores, weights)


@T.macro
def _find_values(slots: _Operands, slot: Expr, state: Buffer, values: Buffer) -> None:
    """What the chunk's keys write, transposed."""
    block_v, chunk = values.shape
    if slots.mixes is None:
        for c, j in T.Parallel(block_v, chunk):
            values[c, j] = slots.v[slot, j, c]
    else:
        sums = T.alloc_fragment((block_v, chunk), "float32")
        T.gemm(state, slots.k[slot, :, :], sums, False, True, BY_ROWS, clear_accum=True)
        for c, j in T.Parallel(block_v, chunk):
            recalled = sums[c, j] * slots.decays[slot, SINCE_START * chunk + j]
            values[c, j] = T.cast(slots.v[slot, j, c], "float32") - recalled
        T.gemm(values, slots.mixes[slot, :, :], sums, False, True, BY_ROWS, clear_accum=True)
        T.copy(sums, values)


def history_type(name: str, dtype: str) -> Buffer:
    """The state that each chunk starts from, transposed: `[B * chunks, Dv, H, D]`."""
    return strided(name, (None, None, None, in_vectors(f"{name}_width", ALIGN)), dtype)


def chunked_scan(dtype: str, width: int, tiling: Tiling, delta: bool) -> Any:
    chunk, block_v, stages = tiling
    Q, K, V, Out = sequence_types(dtype, "q k", "v out")
    Decays = decays_type(chunk)
    Mixes = mixes_type(dtype, chunk) if delta else optional(1, None)
    History = optional(1, None) if delta else history_type("history", dtype)
    First, Last = (strided(name, (None,) * 4, "float32") for name in ("first", "last"))

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        decays: Decays,
        mixes: Mixes,
        first: First,
        out: Out,
        last: Last,
        history: History,
        read_scale: T.float32,
        write_scale: T.float32,
        resumes: T.int32,
        records: T.int32,
        backwards: T.int32,
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        batches, length, heads, v_dim = v.shape
        chunks, parts = T.ceildiv(length, chunk), T.ceildiv(v_dim, block_v)
        tensors = _Operands(q, k, v, decays, mixes if delta else None)
        with T.Kernel(batches * heads * parts, threads=block_v // 16 * warp_size()) as item:
            assume_aligned(q, k, v, decays, out, mixes, history)
            slots = _alloc_slots(dtype, width, tiling, delta)
            weights = T.alloc_shared((chunk, chunk), dtype)
            state = T.alloc_fragment((block_v, width), "float32")
            rounded = T.alloc_fragment((block_v, width), dtype)
            values = T.alloc_fragment((block_v, chunk), dtype)
            faded = T.alloc_fragment((block_v, chunk), dtype)
            output = T.alloc_fragment((block_v, chunk), "float32")

            rest, part = split(item, parts)
            batch, head = split(rest, heads)
            channel = part * block_v
            sign, start = opaque(1 - 2 * backwards), opaque(backwards * (chunks - 1))
            # The two planes of factors change places when time runs backwards.
            reads = T.if_then_else(backwards > 0, UNTIL_END, SINCE_START) * chunk
            writes = T.if_then_else(backwards > 0, SINCE_START, UNTIL_END) * chunk

            if stages == 2:
                _start_loading_chunk(tensors, (batch, start, head, channel), slots, 0)
            T.clear(state)
            if resumes > 0:
                for c, d in T.Parallel(block_v, width):
                    state[c, d] = first[batch, head, d, channel + c]
            for turn in T.serial(chunks):
                index, slot = opaque(start + turn * sign), turn % stages
                T.assume(index >= 0)
                if stages == 1:
                    T.sync_threads()
                    _start_loading_chunk(tensors, (batch, index, head, channel), slots, 0)
                transfers.finish_loading()
                if stages == 2:
                    if turn + 1 < chunks:
                        following = (batch, opaque(index + sign), head, channel)
                        _start_loading_chunk(tensors, following, slots, (turn + 1) % 2)

                T.copy(state, rounded)
                if not delta:
                    if records > 0:
                        for c, d in T.Parallel(block_v, width):
                            history[batch * chunks + index, channel + c, head, d] = rounded[c, d]
                _weigh_pairs(slots, slot, sign, read_scale * write_scale, weights)
                T.gemm(rounded, slots.q[slot, :, :], output, False, True, BY_ROWS, clear_accum=True)
                _find_values(slots, slot, rounded, values)
                for c, i in T.Parallel(block_v, chunk):
                    output[c, i] *= slots.decays[slot, reads + i] * read_scale
                T.sync_threads()
                T.gemm(values, weights, output, False, True, BY_ROWS)
                for c, i in T.Parallel(block_v, chunk):
                    slots.v[slot, i, c] = output[c, i]

                for c, j in T.Parallel(block_v, chunk):
                    factor = slots.decays[slot, writes + j] * write_scale
                    faded[c, j] = T.cast(values[c, j], "float32") * factor
                whole = slots.decays[slot, SINCE_START * chunk + chunk - 1]
                for c, d in T.Parallel(block_v, width):
                    state[c, d] *= whole
                T.sync_threads()
                for i, c in T.Parallel(chunk, block_v, loop_layout=copy_layout((chunk, block_v))):
                    out[batch, index * chunk + i, head, channel + c] = slots.v[slot, i, c]
                T.gemm(faded, slots.k[slot, :, :], state, policy=BY_ROWS)
            for c, d in T.Parallel(block_v, width):
                last[batch, head, d, channel + c] = state[c, d]

    return program
