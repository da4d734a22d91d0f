"""Linear attention and the gated delta rule, a chunk of tokens at a time.

Memory is the bound: each token is read once, and the state stays in registers. A block owns some
value channels of one head and walks its chunks, while the next chunk loads. It holds the state and
the output transposed, with 16 value channels to a warp. Each is then the left operand of every
product that it enters, and only the chunk's own scores pass between warps. Reading the right
operands from shared memory is most of the work, so `warpgroups` share those reads where they exist.

Backwards in time, with other tensors in the three roles, the same scan gives the gradients. The
delta rule first replaces the chunk's values with their corrections (`corrections.py`). With too few
heads to fill the processors, a sequence is cut into segments (`segments.py`).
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
from tileops_portable.subquadratic.programs import walk as walking
from tileops_portable.subquadratic.programs.corrections import mixes_type
from tileops_portable.subquadratic.programs.decays import decays_type
from tileops_portable.subquadratic.programs.tiles import sequence_types
from tileops_portable.subquadratic.programs.units import (
    any_scaled,
    divide_rows,
    from_units,
    in_two_parts,
    in_units,
    multiply_rows,
    rounded,
    units_of,
)
from tileops_portable.subquadratic.programs.walk import Operands
from tileops_portable.subquadratic.recurrences import LOG, SINCE_START, Tiling, needs_units


@dataclass(frozen=True)
class _Weights:
    """What each token of the chunk reads of each one's value, in shared memory."""

    high: Buffer
    low: Buffer | None
    """What rounding left, for the delta rule."""
    units: Buffer | None


@T.macro
def _weigh_pairs(slots: Operands, slot: Expr, sign: Expr, scale: Expr, weights: _Weights) -> None:
    """`sign` is -1 backwards in time."""
    chunk, dtype = weights.high.shape[0], weights.high.dtype
    scores = T.alloc_fragment((chunk, chunk), "float32")
    T.gemm(slots.q[slot, :, :], slots.k[slot, :, :], scores, transpose_B=True, clear_accum=True)
    for i, j in T.Parallel(chunk, chunk):
        log = slots.decays[slot, LOG * chunk + i] - slots.decays[slot, LOG * chunk + j]
        weight = scores[i, j] * scale * T.exp2(log * T.cast(sign, "float32"))
        scores[i, j] = T.if_then_else(i * sign >= j * sign, weight, T.float32(0))
    units = units_of(scores, dtype, by_rows=False)
    if units is not None:
        T.copy(units, weights.units)
    if weights.low is None:
        divide_rows(scores, units)
        T.copy(scores, weights.high)
    else:
        high_scores, low_scores = in_two_parts(scores, units, dtype)
        T.copy(high_scores, weights.high)
        T.copy(low_scores, weights.low)


@T.macro
def _find_values(
    slots: Operands, slot: Expr, state: Buffer, state_units: Buffer | None, values: Buffer
) -> None:
    """What the chunk's keys write, transposed."""
    block_v, chunk = values.shape
    if slots.mixes is None:
        for c, j in T.Parallel(block_v, chunk):
            values[c, j] = slots.v[slot, j, c]
    else:
        T.gemm(
            state, slots.k[slot, :, :], values, transpose_B=True, policy=BY_ROWS, clear_accum=True
        )
        for c, j in T.Parallel(block_v, chunk):
            recalled = values[c, j] * slots.decays[slot, SINCE_START * chunk + j]
            values[c, j] = T.cast(slots.v[slot, j, c], "float32") - from_units(
                recalled, state_units, c
            )
        units = units_of(values, state.dtype)
        misses = rounded(values, units, state.dtype)
        T.gemm(
            misses,
            slots.mixes[2 * slot, :, :],
            values,
            transpose_B=True,
            policy=BY_ROWS,
            clear_accum=True,
        )
        T.gemm(misses, slots.mixes[2 * slot + 1, :, :], values, transpose_B=True, policy=BY_ROWS)
        multiply_rows(values, units)


@T.macro
def _read_values(values: Buffer, weights: _Weights, output: Buffer) -> None:
    """Add to the transposed output, whose columns are the rows of the weights."""
    scaled = False if weights.units is None else any_scaled(weights.units)
    if scaled:
        for c, i in T.Parallel(*output.shape):
            output[c, i] = in_units(output[c, i], weights.units, i)
    if weights.low is None:
        T.gemm(values, weights.high, output, transpose_B=True, policy=BY_ROWS)
    else:
        units = units_of(values, weights.high.dtype)
        high, low = in_two_parts(values, units, weights.high.dtype)
        divide_rows(output, units)
        T.gemm(high, weights.high, output, transpose_B=True, policy=BY_ROWS)
        T.gemm(high, weights.low, output, transpose_B=True, policy=BY_ROWS)
        T.gemm(low, weights.high, output, transpose_B=True, policy=BY_ROWS)
        multiply_rows(output, units)
    if scaled:
        for c, i in T.Parallel(*output.shape):
            output[c, i] = from_units(output[c, i], weights.units, i)


def history_type(name: str, dtype: str) -> Buffer:
    """The state that each chunk starts from, transposed: `[B * chunks, Dv, H, D]`."""
    return strided(name, (None, None, None, in_vectors(f"{name}_width", ALIGN)), dtype)


def history_units_type(name: str, dtype: str | None) -> Buffer:
    """The units of a history's rows, if it has any: `[B * chunks, Dv, H, 1]`."""
    return strided(name, (None,) * 4, "float32") if needs_units(dtype) else optional(1, None)


def chunked_scan(dtype: str, width: int, tiling: Tiling, delta: bool, warpgroups: bool) -> Any:
    chunk, block_v, stages = tiling
    Q, K, V, Out = sequence_types(dtype, "q k", "v out")
    Decays = decays_type(chunk)
    Mixes = mixes_type(dtype, chunk) if delta else optional(1, None)
    History = optional(1, None) if delta else history_type("history", dtype)
    HistoryUnits = history_units_type("history_units", None if delta else dtype)
    First, Last = (strided(name, (None,) * 4, "float32") for name in ("first", "last"))
    passes = transfers.PASS_CONFIGS | ({"tl.disable_wgmma": False} if warpgroups else {})
    if needs_units(dtype):  # Their reductions need the whole prover.
        passes = {name: value for name, value in passes.items() if name not in QUICK_PROVER}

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
        history_units: HistoryUnits,
        read_scale: T.float32,
        write_scale: T.float32,
        resumes: T.int32,
        records: T.int32,
        backwards: T.int32,
        span: T.int32,
    ) -> None:
        T.annotate_pass_configs(passes)
        chunks = T.ceildiv(v.shape[1], chunk)
        segments = T.ceildiv(chunks, span)
        tensors = Operands(q, k, v, decays, mixes if delta else None)
        blocks = walking.count_walks(v, tiling, segments)
        with T.Kernel(blocks, threads=block_v // 16 * warp_size()) as item:
            assume_aligned(q, k, v, decays, out, mixes, history)
            slots = walking.alloc_slots(tensors, width, tiling)
            high_weights = T.alloc_shared((chunk, chunk), dtype)
            low_weights = T.alloc_shared((chunk, chunk), dtype) if delta else None
            weight_units = T.alloc_shared((chunk,), "float32") if needs_units(dtype) else None
            weights = _Weights(high_weights, low_weights, weight_units)
            state = T.alloc_fragment((block_v, width), "float32")
            values = T.alloc_fragment((block_v, chunk), "float32" if delta else dtype)
            output = T.alloc_fragment((block_v, chunk), "float32")

            walk = walking.find_walk(item, v, tiling, segments, span, backwards)
            batch, head, channel = walk.batch, walk.head, walk.channel
            walking.begin(tensors, walk, slots)
            T.clear(state)
            if resumes > 0:
                sequence = opaque(batch * segments + walk.segment)
                for c, d in T.Parallel(block_v, width):
                    state[c, d] = first[sequence, head, d, channel + c]
                if walking.forgets(decays, batch, head, walk.start, backwards):
                    T.clear(state)
            for turn in T.serial(walk.turns):
                index, slot = opaque(walk.start + turn * walk.sign), turn % stages
                T.assume(index >= 0)
                walking.wait_for_chunk(tensors, walk, turn, slots, warpgroups)
                units = units_of(state, dtype)
                held = rounded(state, units, dtype)
                if not delta:
                    if records > 0:
                        for c, d in T.Parallel(block_v, width):
                            history[batch * chunks + index, channel + c, head, d] = held[c, d]
                        if units is not None:
                            for c in T.Parallel(block_v):
                                history_units[batch * chunks + index, channel + c, head, 0] = units[
                                    c
                                ]
                _weigh_pairs(slots, slot, walk.sign, read_scale * write_scale, weights)
                T.gemm(
                    held,
                    slots.q[slot, :, :],
                    output,
                    transpose_B=True,
                    policy=BY_ROWS,
                    clear_accum=True,
                )
                multiply_rows(output, units)
                _find_values(slots, slot, held, units, values)
                for c, i in T.Parallel(block_v, chunk):
                    factor = slots.decays[slot, walk.plane(SINCE_START) * chunk + i] * read_scale
                    output[c, i] = output[c, i] * factor
                walking.publish(warpgroups)
                _read_values(values, weights, output)
                for c, i in T.Parallel(block_v, chunk):
                    slots.v[slot, i, c] = output[c, i]
                T.sync_threads()
                for i, c in T.Parallel(chunk, block_v, loop_layout=copy_layout((chunk, block_v))):
                    out[batch, index * chunk + i, head, channel + c] = slots.v[slot, i, c]
                walking.add_chunk(walk, slots, slot, values, write_scale, state)
            if walk.segment == segments - 1:
                for c, d in T.Parallel(block_v, width):
                    last[batch, head, d, channel + c] = state[c, d]

    return program
