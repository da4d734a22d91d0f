"""How a block walks the chunks of its sequence, and adds each to its state."""

from dataclasses import dataclass

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.language import Buffer, Expr, opaque, warp_size
from tileops_portable.products import Products
from tileops_portable.subquadratic.programs.chunks import Cut, Sequence
from tileops_portable.subquadratic.programs.tiles import split, start_loading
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

    sequence: Sequence
    head: Expr
    key_head: Expr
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


def count_walks(cut: Cut, v: Buffer, tiling: Tiling, segments: Expr) -> Expr:
    parts = T.ceildiv(v.shape[3], tiling.block_v)
    return cut.count_sequences(v.shape[0]) * segments * v.shape[2] * parts


def find_walk(
    item: Expr,
    cut: Cut,
    tensors: Operands,
    tiling: Tiling,
    segments: Expr,
    span: Expr,
    backwards: Expr,
) -> Walk:
    """Each segment but the sequence's last has `span` chunks."""
    _, length, heads, v_dim = tensors.v.shape
    rest, part = split(item, T.ceildiv(v_dim, tiling.block_v))
    rest, head = split(rest, heads)
    number, segment = split(rest, segments)
    sequence = cut.sequence(number, T.ceildiv(length, tiling.chunk))
    sign = opaque(1 - 2 * backwards)
    start = opaque(sequence.first_chunk + backwards * (sequence.chunks - 1) + sign * segment * span)
    turns = opaque(T.min(span, sequence.chunks - segment * span))
    key_head = cut.key_head(head, heads, tensors.k)
    return Walk(sequence, head, key_head, part * tiling.block_v, segment, start, turns, sign)


@T.macro
def alloc_slots(tensors: Operands, width: int, tiling: Tiling) -> Operands:
    (chunk, block_v, stages), dtype = tiling, tensors.k.dtype
    q_shared = None if tensors.q is None else T.alloc_shared((stages, chunk, width), dtype)
    k_shared = T.alloc_shared((stages, chunk, width), dtype)
    v_shared = T.alloc_shared((stages * chunk, block_v + PADDING), dtype)
    decays_shared = T.alloc_shared((stages, len(PLANES) * chunk), "float32")
    mixes_shape = T.meta_var((2 * stages, chunk, chunk))
    mixes_shared = None if tensors.mixes is None else T.alloc_shared(mixes_shape, dtype)
    return Operands(q_shared, k_shared, v_shared, decays_shared, mixes_shared)


@T.macro
def _start_loading_chunk(tensors: Operands, walk: Walk, turn: Expr, slots: Operands) -> None:
    stages, chunk, _ = map(int, slots.k.shape)
    index, slot = opaque(walk.start + turn * walk.sign), turn % stages
    T.assume(index >= 0)
    batch, row = T.meta_var(walk.sequence.batch), walk.sequence.row(index)
    if tensors.q is not None:
        start_loading(tensors.q, (batch, row, walk.key_head, 0), slots.q, slot)
    start_loading(tensors.k, (batch, row, walk.key_head, 0), slots.k, slot)
    shape = T.meta_var((chunk, int(slots.v.shape[1]) - PADDING))
    start_loading(tensors.v, (batch, row, walk.head, walk.channel), slots.v, slot, shape)
    if tensors.mixes is not None:
        for part in (0, 1):
            start_loading(
                tensors.mixes, (batch, row, 2 * walk.head + part, 0), slots.mixes, 2 * slot + part
            )
    for i in T.Parallel(slots.decays.shape[1], prefer_async=True, annotations=transfers.NO_WAIT):
        slots.decays[slot, i] = tensors.decays[batch, walk.head, index, i]
    T.ptx_commit_group()


@T.macro
def begin(tensors: Operands, walk: Walk, slots: Operands) -> None:
    if int(slots.k.shape[0]) == 2:
        _start_loading_chunk(tensors, walk, 0, slots)


@T.macro
def wait_for_chunk(
    tensors: Operands, walk: Walk, turn: Expr, slots: Operands, products: Products
) -> None:
    """Until it lies in slot `turn % stages`."""
    if int(slots.k.shape[0]) == 1:
        T.sync_threads()
        _start_loading_chunk(tensors, walk, turn, slots)
    T.ptx_wait_group(0)
    products.publish()


@T.macro
def look_ahead(tensors: Operands, walk: Walk, turn: Expr, slots: Operands) -> None:
    """Start loading the next chunk, if it has a slot."""
    if turn + 1 < walk.turns if int(slots.k.shape[0]) == 2 else False:
        _start_loading_chunk(tensors, walk, turn + 1, slots)


@T.macro
def _alloc_upright(chunk: int, block_v: int, dtype: str) -> Buffer:
    """In the registers that a product gives its transpose."""
    upright = T.alloc_fragment((chunk, block_v), dtype)
    if warp_size() == 32:
        layout = T.Fragment(
            upright.shape,
            forward_thread_fn=lambda j, c: c // 16 * 32 + c % 8 * 4 + j % 8 // 2,
            forward_index_fn=lambda j, c: j // 8 * 4 + c % 16 // 8 * 2 + j % 2,
        )
        T.annotate_layout({upright: layout})
    return upright


@T.macro
def read_values(slots: Operands, slot: Expr, values: Buffer) -> None:
    """Transposed. A copy between tiles of two dimensions can move whole matrices at a time."""
    block_v, chunk = values.shape
    upright = _alloc_upright(chunk, block_v, slots.v.dtype)
    T.copy(slots.v[slot * chunk : (slot + 1) * chunk, 0:block_v], upright)
    for c, j in T.Parallel(block_v, chunk):
        values[c, j] = upright[j, c]


@T.macro
def replace_values(slots: Operands, slot: Expr, output: Buffer) -> None:
    """The reverse of `read_values`."""
    block_v, chunk = output.shape
    upright = _alloc_upright(chunk, block_v, slots.v.dtype)
    for c, i in T.Parallel(block_v, chunk):
        upright[i, c] = output[c, i]
    T.copy(upright, slots.v[slot * chunk : (slot + 1) * chunk, 0:block_v])


def forgets(decays: Buffer, batch: Expr, head: Expr, index: Expr, backwards: Expr) -> Expr:
    """Whether that chunk's first token forgets the state. A factor of 0 would keep a NaN in it."""
    chunk = decays.shape[3] // len(PLANES)
    return T.And(backwards == 0, decays[batch, head, index, SINCE_START * chunk] == 0)


def whole_decay(slots: Operands, slot: Expr) -> Expr:
    return slots.decays[slot, (SINCE_START + 1) * slots.k.shape[1] - 1]


@T.macro
def fade(
    walk: Walk, slots: Operands, slot: Expr, values: Buffer, scale: Expr, state: Buffer
) -> Buffer:
    """Decay the state over the chunk, and give what is left of the values at its end. All three
    are transposed."""
    block_v, chunk = values.shape
    faded = T.alloc_fragment((block_v, chunk), values.dtype)
    for c, j in T.Parallel(block_v, chunk):
        factor = slots.decays[slot, walk.plane(UNTIL_END) * chunk + j] * scale
        faded[c, j] = T.cast(values[c, j], "float32") * factor
    whole = whole_decay(slots, slot)
    for c, d in T.Parallel(*state.shape):
        state[c, d] *= whole
    return faded


@T.macro
def start_writing(faded: Buffer, keys: Buffer, state: Buffer, products: Products) -> None:
    products.start(faded, keys, state, policy=T.GemmWarpPolicy.FullRow)
