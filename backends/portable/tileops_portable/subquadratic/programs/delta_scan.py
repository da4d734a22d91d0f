"""The two scans of the delta rule's backward pass, which record what `delta_gradients.py` needs.

Forwards, it finds the state `S` before each chunk, and what the tokens write: `U = M (V - K S)`,
with `M` from `corrections.py`. Backwards, it finds the gradient `P` of the state after each chunk,
and the values' gradient `Mᵀ (K P + scoresᵀ grad)`. Decays are left out of those formulas.

Writing the states is the bound. As in `scan.py`, a block owns some value channels of one head, and
holds them transposed, 16 to a warp, while the next chunk loads.

With a decay for each channel, `channel_pairs.py` has applied the decays to all but the state. The
forward scan then also serves the forward pass, where it gives outputs and records nothing.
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
from tileops_portable.subquadratic.delta import Task
from tileops_portable.subquadratic.programs.channel_pairs import channel_decays_type
from tileops_portable.subquadratic.programs.chunks import Cut, Sequence, edges_type
from tileops_portable.subquadratic.programs.corrections import mixes_type
from tileops_portable.subquadratic.programs.decays import decays_type, lift
from tileops_portable.subquadratic.programs.tiles import (
    gate_type,
    sequence_types,
    split,
    start_loading,
)
from tileops_portable.subquadratic.programs.units import in_two_parts
from tileops_portable.subquadratic.recurrences import (
    LOG,
    PADDING,
    SINCE_START,
    UNTIL_END,
    Layout,
    Tiling,
)


def lift_betas(dtype: str) -> Any:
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
                found = lift(given)
                lifted[batch, part * rows + i, group * heads + h] = found

    return program


def records_type(name: str, dtype: str) -> Buffer:
    """A state for each chunk, transposed: `[B * chunks, Dv, H, D]`."""
    return strided(name, (None, None, None, in_vectors(f"{name}_width", ALIGN)), dtype)


@dataclass(frozen=True)
class _Inputs:
    """The tensors, or their slots in shared memory. Any that is not needed is None."""

    q: Buffer
    k: Buffer
    writing_k: Buffer
    weights: Buffer
    v: Buffer
    decays: Buffer
    mixes: Buffer


@T.macro
def _start_loading(
    tensors: _Inputs, sequence: Sequence, place: tuple[Expr, ...], slot: Expr, slots: _Inputs
) -> None:
    """`place` is a chunk's number, a head and a channel."""
    batch, head = T.meta_var(sequence.batch), T.meta_var(place[1])
    index = opaque(place[0])
    T.assume(index >= 0)
    row = sequence.row(index)
    if slots.q is not None:
        start_loading(tensors.q, (batch, row, head, 0), slots.q, slot)
    start_loading(tensors.k, (batch, row, head, 0), slots.k, slot)
    if slots.writing_k is not None:
        start_loading(tensors.writing_k, (batch, row, head, 0), slots.writing_k, slot)
    start_loading(tensors.v, (batch, row, head, place[2]), slots.v, slot)
    for part in (0, 1):
        start = T.meta_var((batch, row, 2 * head + part, 0))
        start_loading(tensors.mixes, start, slots.mixes, 2 * slot + part)
        if slots.weights is not None:
            start_loading(tensors.weights, start, slots.weights, 2 * slot + part)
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


@T.macro
def _read_outputs(slots: _Inputs, slot: Expr, held: Buffer, corrections: Buffer) -> Buffer:
    outputs = T.alloc_fragment(corrections.shape, "float32")
    high, low = in_two_parts(corrections, None, held.dtype)
    T.gemm(held, slots.q[slot, :, :], outputs, transpose_B=True, policy=BY_ROWS, clear_accum=True)
    T.gemm(high, slots.weights[2 * slot, :, :], outputs, transpose_B=True, policy=BY_ROWS)
    T.gemm(high, slots.weights[2 * slot + 1, :, :], outputs, transpose_B=True, policy=BY_ROWS)
    T.gemm(low, slots.weights[2 * slot, :, :], outputs, transpose_B=True, policy=BY_ROWS)
    return outputs


def delta_scan(
    dtype: str, width: int, tiling: Tiling, task: Task, layout: Layout, channels: bool
) -> Any:
    """Backwards, `v` is the output's gradient. `remainders` takes what rounding leaves of the
    corrections. With `channels`, `k` reads the state and `writing_k` writes it."""
    chunk, block_v, stages = tiling
    backwards, recalls, reads = task == "pull", task == "recall", task != "recall"

    def only_if(wanted: bool, kind: Buffer) -> Buffer:
        return kind if wanted else optional(1, None)

    Q, K, WritingK, V, Out, Rest = sequence_types(dtype, "q k writing_k", "v out remainders")
    Q, WritingK, Rest = only_if(reads, Q), only_if(channels, WritingK), only_if(recalls, Rest)
    Decays = channel_decays_type(width) if channels else decays_type(chunk)
    Mixes, Edges = mixes_type(dtype, chunk), edges_type(layout)
    Weights = only_if(channels and reads, mixes_type(dtype, chunk, "weights"))
    Records = only_if(task != "output", records_type("records", dtype))
    First = strided("first", (None,) * 4, "float32")
    Last = only_if(reads, strided("last", (None,) * 4, "float32"))
    reading, writing = (UNTIL_END, SINCE_START) if backwards else (SINCE_START, UNTIL_END)
    sign, keys, squares = -1 if backwards else 1, (stages, chunk, width), (2 * stages, chunk, chunk)

    def decayed(value: Expr, factors: Buffer, slot: Expr, plane: int, token: Expr) -> Expr:
        return value if channels else value * factors[slot, plane * chunk + token]

    @T.prim_func
    def program(
        q: Q,
        k: K,
        writing_k: WritingK,
        v: V,
        decays: Decays,
        mixes: Mixes,
        weights: Weights,
        edges: Edges,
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
        parts, cut = T.ceildiv(v.shape[3], block_v), Cut(layout, edges, v.shape[1], chunk)
        blocks = cut.count_sequences(batches) * heads * parts
        with T.Kernel(blocks, threads=block_v // 16 * warp_size()) as item:
            assume_aligned(q, k, writing_k, v, decays, mixes, weights, out, remainders, records)
            q_shared = T.alloc_shared(keys, dtype) if reads else None
            k_shared = T.alloc_shared(keys, dtype)
            writers = T.alloc_shared(keys, dtype) if channels else None
            v_shared = T.alloc_shared((stages, chunk, block_v), dtype)
            factors = T.alloc_shared((stages, decays.shape[3]), "float32")
            mixes_shared = T.alloc_shared(squares, dtype)
            weights_shared = T.alloc_shared(squares, dtype) if channels and reads else None
            found_weights = None if channels or recalls else T.alloc_shared((chunk, chunk), dtype)
            held_shared = T.alloc_shared((block_v, width + PADDING), dtype)
            out_shared = T.alloc_shared((chunk, block_v + PADDING), dtype)
            low_shared = T.alloc_shared((chunk, block_v + PADDING), dtype) if recalls else None
            state = T.alloc_fragment((block_v, width), "float32")
            held = T.alloc_fragment((block_v, width), dtype)
            values = T.alloc_fragment((block_v, chunk), "float32")
            given = T.alloc_fragment((block_v, chunk), dtype)
            high = T.alloc_fragment((block_v, chunk), dtype)
            low = T.alloc_fragment((block_v, chunk), dtype)
            tensors = _Inputs(q, k, writing_k, weights, v, decays, mixes)
            slots = _Inputs(
                q_shared, k_shared, writers, weights_shared, v_shared, factors, mixes_shared
            )

            rest, part = split(item, parts)
            number, head = split(rest, heads)
            sequence, channel = cut.sequence(number, chunks), part * block_v
            batch = T.meta_var(sequence.batch)
            start = T.meta_var(sequence.first_chunk + (sequence.chunks - 1 if backwards else 0))
            if stages == 2:
                _start_loading(tensors, sequence, (start, head, channel), 0, slots)
            T.clear(state)
            if resumes > 0:
                for c, d in T.Parallel(block_v, width):
                    state[c, d] = first[number, head, d, channel + c]
                # A factor of 0 would keep a NaN.
                if channels and not backwards:
                    for c, d in T.Parallel(block_v, width):
                        if decays[batch, head, start, width + d] == 0:
                            state[c, d] = 0
                elif False if backwards else decays[batch, head, start, SINCE_START * chunk] == 0:
                    T.clear(state)
            for turn in T.serial(sequence.chunks):
                index, slot = opaque(start + turn * sign), turn % stages
                T.assume(index >= 0)
                if stages == 1:
                    T.sync_threads()
                    _start_loading(tensors, sequence, (index, head, channel), 0, slots)
                transfers.finish_loading()
                if turn + 1 < sequence.chunks if stages == 2 else False:
                    _start_loading(
                        tensors, sequence, (index + sign, head, channel), 1 - slot, slots
                    )

                T.copy(state, held)
                if task != "output":
                    for c, d in T.Parallel(block_v, width):
                        held_shared[c, d] = held[c, d]
                T.clear(values)
                T.gemm(held, k_shared[slot, :, :], values, transpose_B=True, policy=BY_ROWS)
                for c, j in T.Parallel(block_v, chunk):
                    given[c, j] = v_shared[slot, j, c]
                for c, j in T.Parallel(block_v, chunk):
                    read = decayed(values[c, j], factors, slot, reading, j)
                    values[c, j] = read if backwards else T.cast(given[c, j], "float32") - read
                if backwards and channels:
                    T.gemm(given, weights_shared[2 * slot, :, :], values, policy=BY_ROWS)
                elif backwards:
                    _weigh_pairs(slots, slot, scale, found_weights)
                    T.gemm(given, found_weights, values, policy=BY_ROWS)
                _split(values, high, low)
                T.clear(values)
                for half in (0, 1):
                    mix = T.meta_var(mixes_shared[2 * slot + half, :, :])
                    T.gemm(high, mix, values, transpose_B=not backwards, policy=BY_ROWS)
                    if half == 0:
                        T.gemm(low, mix, values, transpose_B=not backwards, policy=BY_ROWS)
                results = _read_outputs(slots, slot, held, values) if task == "output" else None
                for c, j in T.Parallel(block_v, chunk):
                    rounded = T.cast(values[c, j] if results is None else results[c, j], dtype)
                    out_shared[j, c] = rounded
                    if recalls:
                        low_shared[j, c] = values[c, j] - T.cast(rounded, "float32")
                T.sync_threads()
                row = sequence.row(index)
                for i, c in T.Parallel(chunk, block_v, loop_layout=copy_layout((chunk, block_v))):
                    out[batch, row + i, head, channel + c] = out_shared[i, c]
                    if recalls:
                        remainders[batch, row + i, head, channel + c] = low_shared[i, c]
                if task != "output":
                    for c, d in T.Parallel(*held.shape, loop_layout=copy_layout(held.shape)):
                        records[batch * chunks + index, channel + c, head, d] = held_shared[c, d]

                whole = None if channels else factors[slot, (SINCE_START + 1) * chunk - 1]
                for c, d in T.Parallel(block_v, width):
                    state[c, d] *= factors[slot, d] if channels else whole
                for c, j in T.Parallel(block_v, chunk):
                    values[c, j] *= decayed(T.float32(sign), factors, slot, writing, j)
                _split(values, high, low)
                written_by = T.meta_var((writers if channels else k_shared)[slot, :, :])
                T.gemm(high, written_by, state, policy=BY_ROWS)
                T.gemm(low, written_by, state, policy=BY_ROWS)
                if backwards:
                    for c, j in T.Parallel(block_v, chunk):
                        factor = decayed(scale, factors, slot, writing, j)
                        high[c, j] = T.cast(given[c, j], "float32") * factor
                    T.gemm(high, q_shared[slot, :, :], state, policy=BY_ROWS)
            if reads:
                for c, d in T.Parallel(block_v, width):
                    last[number, head, d, channel + c] = state[c, d]

    return program
