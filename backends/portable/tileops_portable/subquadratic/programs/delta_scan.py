"""The two scans of the delta rule's backward pass, which record what `delta_gradients.py` needs.

Forwards, it finds the state `S` before each chunk, and what the tokens write: `U = M (V - K S)`,
with `M` from `corrections.py`. Backwards, it finds the gradient `P` of the state after each chunk,
and the values' gradient `Mᵀ (K P + scoresᵀ grad)`. Decays are left out of those formulas.

Writing the states is the bound. As in `scan.py`, a block owns some value channels of one head, and
holds them transposed, 16 to a warp, while the next chunk loads.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.attention.variant import ALIGN
from tileops_portable.language import (
    QUICK_PROVER,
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
from tileops_portable.subquadratic.programs.corrections import mixes_type
from tileops_portable.subquadratic.programs.decays import decays_type
from tileops_portable.subquadratic.programs.tiles import (
    Place,
    gate_type,
    sequence_types,
    split,
    start_loading,
)
from tileops_portable.subquadratic.recurrences import (
    LOG,
    PADDING,
    PLANES,
    SINCE_START,
    UNTIL_END,
    Tiling,
)

_LEAST_BETA = 2.0**-30


def lift_betas(dtype: str) -> Any:
    """`beta`'s gradient is found by dividing by it, so 0 gives way to a tiny number."""
    Beta, Lifted = gate_type("beta", dtype), gate_type("lifted", "float32")
    rows, heads = 32, 8

    @T.prim_func
    def program(beta: Beta, lifted: Lifted) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        parts, groups = T.ceildiv(beta.shape[1], rows), T.ceildiv(beta.shape[2], heads)
        with T.Kernel(beta.shape[0] * parts * groups, threads=rows * heads) as item:
            rest, group = split(item, groups)
            batch, part = split(rest, parts)
            for i, h in T.Parallel(rows, heads, coalesced_width=1):
                given = T.cast(beta[batch, part * rows + i, group * heads + h], "float32")
                found = T.Select(T.abs(given) < _LEAST_BETA, T.float32(_LEAST_BETA), given)
                lifted[batch, part * rows + i, group * heads + h] = found

    return program


def records_type(name: str, dtype: str) -> Buffer:
    """A state for each chunk, transposed: `[B * chunks, Dv, H, D]`."""
    return strided(name, (None, None, None, in_vectors(f"{name}_width", ALIGN)), dtype)


@dataclass(frozen=True)
class _Inputs:
    """The tensors, or their slots in shared memory. Forwards, `q` is None."""

    q: Buffer
    k: Buffer
    v: Buffer
    decays: Buffer
    mixes: Buffer


@T.macro
def _start_loading(tensors: _Inputs, place: Place, slot: Expr, slots: _Inputs) -> None:
    """`place` has a chunk's number in place of a row."""
    batch, head, chunk = T.meta_var(place[0]), T.meta_var(place[2]), int(slots.k.shape[1])
    index = opaque(place[1])
    T.assume(index >= 0)
    if slots.q is not None:
        start_loading(tensors.q, (batch, index * chunk, head, 0), slots.q, slot)
    start_loading(tensors.k, (batch, index * chunk, head, 0), slots.k, slot)
    start_loading(tensors.v, (batch, index * chunk, head, place[3]), slots.v, slot)
    for part in (0, 1):
        start = T.meta_var((batch, index * chunk, 2 * head + part, 0))
        start_loading(tensors.mixes, start, slots.mixes, 2 * slot + part)
    for i in T.Parallel(slots.decays.shape[1], prefer_async=True, annotations=transfers.NO_WAIT):
        slots.decays[slot, i] = tensors.decays[batch, head, index, i]
    T.ptx_commit_group()


@T.macro
def _weigh_pairs(slots: _Inputs, slot: Expr, scale: Expr, weights: Buffer) -> None:
    """What each token's output reads of each one's correction."""
    chunk = weights.shape[0]
    scores = T.alloc_fragment((chunk, chunk), "float32")
    T.gemm(slots.q[slot, :, :], slots.k[slot, :, :], scores, transpose_B=True, clear_accum=True)
    for i, j in T.Parallel(chunk, chunk):
        log = slots.decays[slot, LOG * chunk + i] - slots.decays[slot, LOG * chunk + j]
        scores[i, j] = T.if_then_else(i >= j, scores[i, j] * scale * T.exp2(log), T.float32(0))
    T.copy(scores, weights)
    T.sync_threads()


@T.macro
def _split(values: Buffer, high: Buffer, low: Buffer) -> None:
    """Corrections mostly undo each other, but not each other's roundings."""
    for c, j in T.Parallel(*values.shape):
        high[c, j] = values[c, j]
        low[c, j] = values[c, j] - T.cast(high[c, j], "float32")


def delta_scan(dtype: str, width: int, tiling: Tiling, backwards: bool) -> Any:
    """`v` is the output's gradient if it goes `backwards`. Forwards, `remainders` takes what
    rounding leaves of `out`."""
    chunk, block_v, stages = tiling
    Q, K, V, Out, Rest = sequence_types(dtype, "q k", "v out remainders")
    Q, Rest = (Q, optional(1, None)) if backwards else (optional(1, None), Rest)
    Decays, Mixes = decays_type(chunk), mixes_type(dtype, chunk)
    Records, First = records_type("records", dtype), strided("first", (None,) * 4, "float32")
    Last = strided("last", (None,) * 4, "float32") if backwards else optional(1, None)
    reading, writing = (UNTIL_END, SINCE_START) if backwards else (SINCE_START, UNTIL_END)

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        decays: Decays,
        mixes: Mixes,
        first: First,
        out: Out,
        remainders: Rest,
        records: Records,
        last: Last,
        scale: T.float32,
        resumes: T.int32,
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        batches, heads, chunks, _ = decays.shape
        parts = T.ceildiv(v.shape[3], block_v)
        with T.Kernel(batches * heads * parts, threads=block_v // 16 * warp_size()) as item:
            assume_aligned(q, k, v, decays, mixes, out, remainders, records)
            q_shared = T.alloc_shared((stages, chunk, width), dtype) if backwards else None
            k_shared = T.alloc_shared((stages, chunk, width), dtype)
            v_shared = T.alloc_shared((stages, chunk, block_v), dtype)
            factors = T.alloc_shared((stages, len(PLANES) * chunk), "float32")
            mixes_shared = T.alloc_shared((2 * stages, chunk, chunk), dtype)
            weights = T.alloc_shared((chunk, chunk), dtype) if backwards else None
            held_shared = T.alloc_shared((block_v, width + PADDING), dtype)
            out_shared = T.alloc_shared((chunk, block_v + PADDING), dtype)
            low_shared = None if backwards else T.alloc_shared((chunk, block_v + PADDING), dtype)
            state = T.alloc_fragment((block_v, width), "float32")
            held = T.alloc_fragment((block_v, width), dtype)
            values = T.alloc_fragment((block_v, chunk), "float32")
            given = T.alloc_fragment((block_v, chunk), dtype)
            high = T.alloc_fragment((block_v, chunk), dtype)
            low = T.alloc_fragment((block_v, chunk), dtype)
            tensors = _Inputs(q, k, v, decays, mixes)
            slots = _Inputs(q_shared, k_shared, v_shared, factors, mixes_shared)

            rest, part = split(item, parts)
            batch, head = split(rest, heads)
            channel, sign = part * block_v, T.meta_var(-1 if backwards else 1)
            start = T.meta_var(chunks - 1 if backwards else 0)
            if stages == 2:
                _start_loading(tensors, (batch, start, head, channel), 0, slots)
            T.clear(state)
            if resumes > 0:
                for c, d in T.Parallel(block_v, width):
                    state[c, d] = first[batch, head, d, channel + c]
                if not backwards:  # A factor of 0 would keep a NaN.
                    if decays[batch, head, 0, SINCE_START * chunk] == 0:
                        T.clear(state)
            for turn in T.serial(chunks):
                index, slot = opaque(start + turn * sign), turn % stages
                T.assume(index >= 0)
                if stages == 1:
                    T.sync_threads()
                    _start_loading(tensors, (batch, index, head, channel), 0, slots)
                transfers.finish_loading()
                if stages == 2:
                    if turn + 1 < chunks:
                        _start_loading(
                            tensors, (batch, index + sign, head, channel), 1 - slot, slots
                        )

                T.copy(state, held)
                for c, d in T.Parallel(block_v, width):
                    held_shared[c, d] = held[c, d]
                T.clear(values)
                T.gemm(held, k_shared[slot, :, :], values, transpose_B=True, policy=BY_ROWS)
                for c, j in T.Parallel(block_v, chunk):
                    given[c, j] = v_shared[slot, j, c]
                for c, j in T.Parallel(block_v, chunk):
                    read = values[c, j] * factors[slot, reading * chunk + j]
                    values[c, j] = read if backwards else T.cast(given[c, j], "float32") - read
                if backwards:
                    _weigh_pairs(slots, slot, scale, weights)
                    T.gemm(given, weights, values, policy=BY_ROWS)
                _split(values, high, low)
                T.clear(values)
                for half in (0, 1):
                    mix = T.meta_var(mixes_shared[2 * slot + half, :, :])
                    T.gemm(high, mix, values, transpose_B=not backwards, policy=BY_ROWS)
                    if half == 0:
                        T.gemm(low, mix, values, transpose_B=not backwards, policy=BY_ROWS)
                for c, j in T.Parallel(block_v, chunk):
                    rounded = T.cast(values[c, j], dtype)
                    out_shared[j, c] = rounded
                    if not backwards:
                        low_shared[j, c] = values[c, j] - T.cast(rounded, "float32")
                T.sync_threads()
                for i, c in T.Parallel(chunk, block_v, loop_layout=copy_layout((chunk, block_v))):
                    out[batch, index * chunk + i, head, channel + c] = out_shared[i, c]
                    if not backwards:
                        remainders[batch, index * chunk + i, head, channel + c] = low_shared[i, c]
                for c, d in T.Parallel(block_v, width, loop_layout=copy_layout((block_v, width))):
                    records[batch * chunks + index, channel + c, head, d] = held_shared[c, d]

                whole = factors[slot, (SINCE_START + 1) * chunk - 1]
                for c, d in T.Parallel(block_v, width):
                    state[c, d] *= whole
                for c, j in T.Parallel(block_v, chunk):
                    values[c, j] *= factors[slot, writing * chunk + j] * sign
                _split(values, high, low)
                T.gemm(high, k_shared[slot, :, :], state, policy=BY_ROWS)
                T.gemm(low, k_shared[slot, :, :], state, policy=BY_ROWS)
                if backwards:
                    for c, j in T.Parallel(block_v, chunk):
                        factor = factors[slot, writing * chunk + j] * scale
                        high[c, j] = T.cast(given[c, j], "float32") * factor
                    T.gemm(high, q_shared[slot, :, :], state, policy=BY_ROWS)
            if backwards:
                for c, d in T.Parallel(block_v, width):
                    last[batch, head, d, channel + c] = state[c, d]

    return program
