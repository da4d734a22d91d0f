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
from tileops_portable.products import Products
from tileops_portable.subquadratic.programs import walk as walking
from tileops_portable.subquadratic.programs.chunks import Cut, edges_type
from tileops_portable.subquadratic.programs.corrections import mixes_type
from tileops_portable.subquadratic.programs.decays import decays_type
from tileops_portable.subquadratic.programs.tiles import Place, sequence_types
from tileops_portable.subquadratic.programs.units import (
    Units,
    any_unusual,
    divide_by,
    in_two_parts,
    in_units,
    multiply_by,
    post_peaks,
    posted_unit,
    rounded,
    units_of,
)
from tileops_portable.subquadratic.programs.walk import Operands, Walk
from tileops_portable.subquadratic.recurrences import LOG, SINCE_START, Layout, Tiling, needs_units

_ADDED = {"transpose_B": True, "policy": BY_ROWS}
_FRESH = {**_ADDED, "clear_accum": True}


@dataclass(frozen=True)
class _Weights:
    """What each token of the chunk reads of each one's value, in shared memory."""

    high: Buffer
    low: Buffer | None
    """What rounding left, for the delta rule."""
    peaks: Buffer | None
    units: Buffer | None
    """Of their rows, in float16. The units are written only if one is not 1."""


@dataclass(frozen=True)
class _Scan:
    """The state and the chunk's output are transposed, and in registers."""

    tensors: Operands
    slots: Operands
    walk: Walk
    weights: _Weights
    products: Products
    state: Buffer
    output: Buffer
    read_scale: Expr
    write_scale: Expr


@T.macro
def _weigh_pairs(scan: _Scan, slot: Expr, scores: Buffer) -> None:
    slots, weights, sign = scan.slots, scan.weights, scan.walk.sign
    chunk = weights.high.shape[0]
    scale = scan.read_scale * scan.write_scale
    for i, j in T.Parallel(chunk, chunk):
        log = slots.decays[slot, LOG * chunk + i] - slots.decays[slot, LOG * chunk + j]
        weight = scores[i, j] * scale * T.exp2(log * T.cast(sign, "float32"))
        scores[i, j] = T.if_then_else(i * sign >= j * sign, weight, T.float32(0))
    if weights.peaks is not None:
        post_peaks(scores, weights.peaks)
    _store_weights(scores, weights)


def _publish_weights(scan: _Scan, scores: Buffer) -> Units | None:
    scan.products.publish()
    return None if scan.weights.peaks is None else _keep_in_range(scan, scores)


@T.macro
def _keep_in_range(scan: _Scan, scores: Buffer) -> Units:
    """Publish the weights again if they need units, which those of the output's columns follow."""
    weights = scan.weights
    units = Units(weights.units, any_unusual(weights.peaks))
    if units.scaled:
        for i in T.Parallel(scores.shape[0]):
            weights.units[i] = posted_unit(weights.peaks, i)
        T.sync_threads()
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = in_units(scores[i, j], weights.units, i)
        _store_weights(scores, weights)
        scan.products.publish()
        for c, i in T.Parallel(*scan.output.shape):
            scan.output[c, i] = in_units(scan.output[c, i], weights.units, i)
    return units


@T.macro
def _store_weights(scores: Buffer, weights: _Weights) -> None:
    if weights.low is None:
        T.copy(scores, weights.high)
    else:
        high_scores, low_scores = in_two_parts(scores, None, weights.high.dtype)
        T.copy(high_scores, weights.high)
        T.copy(low_scores, weights.low)


@T.macro
def _correct(slots: Operands, slot: Expr, values: Buffer, products: Products) -> None:
    """Turn what the state recalls for the chunk's keys into what they write."""
    block_v, chunk = values.shape
    given = T.alloc_fragment(values.shape, slots.v.dtype)
    walking.read_values(slots, slot, given)
    for c, j in T.Parallel(block_v, chunk):
        recalled = values[c, j] * slots.decays[slot, SINCE_START * chunk + j]
        values[c, j] = T.cast(given[c, j], "float32") - recalled
    units = units_of(values, slots.k.dtype)
    misses = rounded(values, units, slots.k.dtype)
    products.start(misses, slots.mixes[2 * slot, :, :], values, **_FRESH)
    products.start(misses, slots.mixes[2 * slot + 1, :, :], values, **_ADDED)
    products.finish(values)
    multiply_by(values, units)


@T.macro
def _apply_corrections(scan: _Scan, slot: Expr, values: Buffer) -> None:
    """Add them to the output and to the state, which they may undo, and so in two parts."""
    slots, weights, products = scan.slots, scan.weights, scan.products
    units = units_of(values, slots.k.dtype)
    divide_by(scan.output, units)
    high, low = in_two_parts(values, units, slots.k.dtype)
    products.start(high, weights.high, scan.output, **_ADDED)
    products.start(high, weights.low, scan.output, **_ADDED)
    products.start(low, weights.high, scan.output, **_ADDED)
    faded = walking.fade(scan.walk, slots, slot, values, scan.write_scale, scan.state)
    faded_units = units_of(faded, slots.k.dtype)
    divide_by(scan.state, faded_units)
    for part in in_two_parts(faded, faded_units, slots.k.dtype):
        walking.start_writing(part, slots.k[slot, :, :], scan.state, products)
    products.finish(scan.output, scan.state)
    multiply_by(scan.output, units)
    multiply_by(scan.state, faded_units)


@T.macro
def _decay_output(scan: _Scan, slot: Expr, units: Units | None) -> None:
    block_v, chunk = scan.output.shape
    multiply_by(scan.output, units)
    for c, i in T.Parallel(block_v, chunk):
        since = scan.slots.decays[slot, scan.walk.plane(SINCE_START) * chunk + i]
        scan.output[c, i] *= since * scan.read_scale


@T.macro
def _linear_chunk(scan: _Scan, turn: Expr, slot: Expr, held: Buffer, units: Units | None) -> None:
    slots, products, (block_v, chunk) = scan.slots, scan.products, scan.output.shape
    values = T.alloc_fragment((block_v, chunk), held.dtype)
    scores = T.alloc_fragment((chunk, chunk), "float32")
    keys = T.meta_var(slots.k[slot, :, :])
    products.start(slots.q[slot, :, :], keys, scores, transpose_B=True, clear_accum=True)
    products.start(held, slots.q[slot, :, :], scan.output, **_FRESH)
    if products.overlap:
        walking.look_ahead(scan.tensors, scan.walk, turn, slots)
    products.finish(scores, scan.output)
    _weigh_pairs(scan, slot, scores)
    _decay_output(scan, slot, units)
    walking.read_values(slots, slot, values)
    faded = walking.fade(scan.walk, slots, slot, values, scan.write_scale, scan.state)
    columns = _publish_weights(scan, scores)
    products.start(values, scan.weights.high, scan.output, **_ADDED)
    walking.start_writing(faded, keys, scan.state, products)
    products.finish(scan.output, scan.state)
    multiply_by(scan.output, columns, axis=1)


@T.macro
def _delta_chunk(scan: _Scan, turn: Expr, slot: Expr, held: Buffer, units: Units | None) -> None:
    slots, products, (block_v, chunk) = scan.slots, scan.products, scan.output.shape
    values = T.alloc_fragment((block_v, chunk), "float32")
    scores = T.alloc_fragment((chunk, chunk), "float32")
    products.start(held, slots.q[slot, :, :], scan.output, **_FRESH)
    products.start(held, slots.k[slot, :, :], values, **_FRESH)
    if products.overlap:
        walking.look_ahead(scan.tensors, scan.walk, turn, slots)
    T.gemm(slots.q[slot, :, :], slots.k[slot, :, :], scores, transpose_B=True, clear_accum=True)
    _weigh_pairs(scan, slot, scores)
    products.finish(scan.output, values)
    _decay_output(scan, slot, units)
    multiply_by(values, units)
    columns = _publish_weights(scan, scores)
    _correct(slots, slot, values, products)
    _apply_corrections(scan, slot, values)
    multiply_by(scan.output, columns, axis=1)


@T.macro
def _record(
    held: Buffer, units: Units | None, history: Buffer, history_units: Buffer, place: Place
) -> None:
    record, channel, head, _ = place
    for c, d in T.Parallel(*held.shape):
        history[record, channel + c, head, d] = held[c, d]
    if units is not None:
        for c in T.Parallel(held.shape[0]):
            history_units[record, channel + c, head, 0] = units.rows[c]


def history_type(name: str, dtype: str) -> Buffer:
    """The state that each chunk starts from, transposed: `[B * chunks, Dv, H, D]`."""
    return strided(name, (None, None, None, in_vectors(f"{name}_width", ALIGN)), dtype)


def history_units_type(name: str, dtype: str | None) -> Buffer:
    """The units of a history's rows, if it has any: `[B * chunks, Dv, H, 1]`."""
    return strided(name, (None,) * 4, "float32") if needs_units(dtype) else optional(1, None)


def chunked_scan(
    dtype: str, width: int, tiling: Tiling, delta: bool, warpgroups: bool, layout: Layout
) -> Any:
    chunk, block_v, stages = tiling
    Q, K, V, Out = sequence_types(dtype, "q k", "v out", layout.grouped)
    Decays, Edges = decays_type(chunk), edges_type(layout)
    Mixes = mixes_type(dtype, chunk) if delta else optional(1, None)
    History = optional(1, None) if delta else history_type("history", dtype)
    HistoryUnits = history_units_type("history_units", None if delta else dtype)
    First, Last = (strided(name, (None,) * 4, "float32") for name in ("first", "last"))
    passes = transfers.PASS_CONFIGS | ({"tl.disable_wgmma": False} if warpgroups else {})
    if needs_units(dtype):  # Their reductions need the whole prover.
        passes = {name: value for name, value in passes.items() if name not in QUICK_PROVER}

    products = Products(warpgroups, overlap=warpgroups and width <= 128)
    take_chunk = _delta_chunk if delta else _linear_chunk

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        decays: Decays,
        mixes: Mixes,
        edges: Edges,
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
        cut = Cut(layout, edges, v.shape[1], chunk)
        tensors = Operands(q, k, v, decays, mixes if delta else None)
        blocks = walking.count_walks(cut, v, tiling, segments)
        with T.Kernel(blocks, threads=block_v // 16 * warp_size()) as item:
            assume_aligned(q, k, v, decays, out, mixes, history)
            slots = walking.alloc_slots(tensors, width, tiling)
            high_weights = T.alloc_shared((chunk, chunk), dtype)
            low_weights = T.alloc_shared((chunk, chunk), dtype) if delta else None
            weight_units = T.alloc_shared((chunk,), "float32") if needs_units(dtype) else None
            peaks = T.alloc_shared((chunk, 4), "float32") if needs_units(dtype) else None
            weights = _Weights(high_weights, low_weights, peaks, weight_units)
            state = T.alloc_fragment((block_v, width), "float32")
            output = T.alloc_fragment((block_v, chunk), "float32")

            walk = walking.find_walk(item, cut, tensors, tiling, segments, span, backwards)
            batch, head, channel = walk.sequence.batch, walk.head, walk.channel
            scales = (read_scale, write_scale)
            scan = _Scan(tensors, slots, walk, weights, products, state, output, *scales)
            walking.begin(tensors, walk, slots)
            T.clear(state)
            if resumes > 0:
                sequence = opaque(walk.sequence.number * segments + walk.segment)
                for c, d in T.Parallel(block_v, width):
                    state[c, d] = first[sequence, head, d, channel + c]
                if walking.forgets(decays, batch, head, walk.start, backwards):
                    T.clear(state)
            for turn in T.serial(walk.turns):
                index, slot = opaque(walk.start + turn * walk.sign), turn % stages
                T.assume(index >= 0)
                walking.wait_for_chunk(tensors, walk, turn, slots, products)
                if not products.overlap:  # Otherwise the first products hide these instructions.
                    walking.look_ahead(tensors, walk, turn, slots)
                units = units_of(state, dtype)
                held = rounded(state, units, dtype)
                if False if delta else records > 0:
                    place = (batch * chunks + index, channel, head, 0)
                    _record(held, units, history, history_units, place)
                take_chunk(scan, turn, slot, held, units)
                walking.replace_values(slots, slot, output)
                T.sync_threads()
                row = walk.sequence.row(index)
                for i, c in T.Parallel(chunk, block_v, loop_layout=copy_layout((chunk, block_v))):
                    out[batch, row + i, head, channel + c] = slots.v[slot * chunk + i, c]
            if walk.segment == segments - 1:
                for c, d in T.Parallel(block_v, width):
                    last[walk.sequence.number, head, d, channel + c] = state[c, d]

    return program
