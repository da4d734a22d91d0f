"""How a block walks the chunks of its sequence, and adds each to its state."""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.subquadratic.programs.tiles import split, start_loading
from tileops_portable.subquadratic.programs.units import (
    divide_rows,
    in_two_parts,
    multiply_rows,
    units_of,
)
from tileops_portable.subquadratic.recurrences import (
    PADDING,
    PLANES,
    SINCE_START,
    UNTIL_END,
    Tiling,
)


@dataclass(frozen=True)
class Operands:
    """The tensors, or their slots in shared memory. Any that is not needed is None."""

    q: Buffer
    k: Buffer
    v: Buffer
    decays: Buffer
    mixes: Buffer


@dataclass(frozen=True)
class Walk:
    """One block's value channels, in one segment of one head's sequence."""

    batch: Expr
    head: Expr
    channel: Expr
    segment: Expr
    """Counted in the direction of the walk."""
    start: Expr
    turns: Expr
    sign: Expr
    """-1 backwards in time."""

    def plane(self, forwards: int) -> Expr:
        """The two planes of factors change places when time runs backwards."""
        return T.if_then_else(self.sign > 0, forwards, SINCE_START + UNTIL_END - forwards)


def count_walks(v: Buffer, tiling: Tiling, segments: Expr) -> Expr:
    return v.shape[0] * segments * v.shape[2] * T.ceildiv(v.shape[3], tiling.block_v)


def find_walk(
    item: Expr, v: Buffer, tiling: Tiling, segments: Expr, span: Expr, backwards: Expr
) -> Walk:
    """Each segment but the sequence's last has `span` chunks."""
    chunks = T.ceildiv(v.shape[1], tiling.chunk)
    rest, part = split(item, T.ceildiv(v.shape[3], tiling.block_v))
    rest, head = split(rest, v.shape[2])
    batch, segment = split(rest, segments)
    sign = opaque(1 - 2 * backwards)
    start = opaque(backwards * (chunks - 1) + sign * segment * span)
    turns = opaque(T.min(span, chunks - segment * span))
    return Walk(batch, head, part * tiling.block_v, segment, start, turns, sign)


@T.macro
def alloc_slots(tensors: Operands, width: int, tiling: Tiling) -> Operands:
    (chunk, block_v, stages), dtype = tiling, tensors.k.dtype
    q_shared = None if tensors.q is None else T.alloc_shared((stages, chunk, width), dtype)
    k_shared = T.alloc_shared((stages, chunk, width), dtype)
    v_shared = T.alloc_shared((stages, chunk, block_v + PADDING), dtype)
    decays_shared = T.alloc_shared((stages, len(PLANES) * chunk), "float32")
    mixes_shape = T.meta_var((2 * stages, chunk, chunk))
    mixes_shared = None if tensors.mixes is None else T.alloc_shared(mixes_shape, dtype)
    return Operands(q_shared, k_shared, v_shared, decays_shared, mixes_shared)


@T.macro
def _start_loading_chunk(tensors: Operands, walk: Walk, turn: Expr, slots: Operands) -> None:
    stages, chunk, padded = map(int, slots.v.shape)
    index, slot = opaque(walk.start + turn * walk.sign), turn % stages
    T.assume(index >= 0)
    corner = (walk.batch, index * chunk, walk.head)
    if tensors.q is not None:
        start_loading(tensors.q, (*corner, 0), slots.q, slot)
    start_loading(tensors.k, (*corner, 0), slots.k, slot)
    start_loading(tensors.v, (*corner, walk.channel), slots.v, slot, padded - PADDING)
    if tensors.mixes is not None:
        for part in (0, 1):
            place = (walk.batch, index * chunk, 2 * walk.head + part, 0)
            start_loading(tensors.mixes, place, slots.mixes, 2 * slot + part)
    for i in T.Parallel(slots.decays.shape[1], prefer_async=True, annotations=transfers.NO_WAIT):
        slots.decays[slot, i] = tensors.decays[walk.batch, walk.head, index, i]
    T.ptx_commit_group()


@T.macro
def begin(tensors: Operands, walk: Walk, slots: Operands) -> None:
    if int(slots.v.shape[0]) == 2:
        _start_loading_chunk(tensors, walk, 0, slots)


@T.macro
def publish(warpgroups: bool) -> None:
    """Show what this thread has put in shared memory to the products of the whole block."""
    if warpgroups:
        T.fence_proxy_async()
    T.sync_threads()


@T.macro
def wait_for_chunk(
    tensors: Operands, walk: Walk, turn: Expr, slots: Operands, warpgroups: bool = False
) -> None:
    """Until it lies in slot `turn % stages`. The next one then loads, if it has a slot."""
    if int(slots.v.shape[0]) == 1:
        T.sync_threads()
        _start_loading_chunk(tensors, walk, turn, slots)
        T.ptx_wait_group(0)
        publish(warpgroups)
    else:
        T.ptx_wait_group(0)
        publish(warpgroups)
        if turn + 1 < walk.turns:
            _start_loading_chunk(tensors, walk, turn + 1, slots)


def forgets(decays: Buffer, batch: Expr, head: Expr, index: Expr, backwards: Expr) -> Expr:
    """Whether that chunk's first token forgets the state. A factor of 0 would keep a NaN in it."""
    chunk = decays.shape[3] // len(PLANES)
    return T.And(backwards == 0, decays[batch, head, index, SINCE_START * chunk] == 0)


def whole_decay(slots: Operands, slot: Expr) -> Expr:
    return slots.decays[slot, (SINCE_START + 1) * slots.k.shape[1] - 1]


@T.macro
def add_chunk(
    walk: Walk, slots: Operands, slot: Expr, values: Buffer, scale: Expr, state: Buffer
) -> None:
    """Take the state from one end of the chunk to the other. It and `values` are transposed."""
    block_v, chunk = values.shape
    faded = T.alloc_fragment((block_v, chunk), values.dtype)
    for c, j in T.Parallel(block_v, chunk):
        factor = slots.decays[slot, walk.plane(UNTIL_END) * chunk + j] * scale
        faded[c, j] = T.cast(values[c, j], "float32") * factor
    whole = whole_decay(slots, slot)
    for c, d in T.Parallel(*state.shape):
        state[c, d] *= whole
    if slots.mixes is None:
        T.gemm(faded, slots.k[slot, :, :], state, policy=T.GemmWarpPolicy.FullRow)
    else:  # The delta rule's corrections are as large as the state that they undo.
        units = units_of(faded, slots.k.dtype)
        divide_rows(state, units)
        for part in in_two_parts(faded, units, slots.k.dtype):
            T.gemm(part, slots.k[slot, :, :], state, policy=T.GemmWarpPolicy.FullRow)
        multiply_rows(state, units)
