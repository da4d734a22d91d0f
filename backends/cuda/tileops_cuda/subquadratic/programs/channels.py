"""What a decay for each channel changes in a solver's work, by the portable `channel_panel.py`'s
levels. The warp takes 8 channels at a time, with four tokens and two channels in each thread.

Each token keeps three factors for the group that it is in: from the group's start, until its end,
and across it. At each level two groups join. The second's tokens read the first's, with each side
faded to where the groups meet. So there is one exponential for each gate, and nothing is divided.

Those products are in TF32. A sequence's first outputs have few scores, which may all be small, and
then bfloat16's rounding of the faded tokens would stand out.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.matmul.programs import dense_instructions as ptx
from tileops_cuda.matmul.programs.dense_loop import rolled
from tileops_cuda.subquadratic.delta import CHUNK, WIDTH
from tileops_cuda.subquadratic.programs import blocks
from tileops_cuda.subquadratic.programs.blocks import lane
from tileops_cuda.subquadratic.programs.stages import WHOLE, Stages, Walk
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.subquadratic.programs.channel_panel import is_parted

_LEVELS = 5
_IN_BAND = 3  # The levels that part a band of 8 tokens, which lie in different lanes.
# A level, a band of readers, and a band that they read.
_PRODUCTS = (
    *((level, band, band) for level in range(_IN_BAND) for band in range(4)),
    *((3, band + 1, band) for band in (0, 2)),
    *((4, reader, band) for reader in (2, 3) for band in (0, 1)),
)


@dataclass(frozen=True)
class _Factors:
    since: Buffer
    until: Buffer
    across: Buffer


@T.macro
def _fade(tokens: Buffer, factors: Buffer) -> Buffer:
    faded = T.alloc_local((8,), "float32")
    for e in T.unroll(8):
        faded[e] = blocks.entry_of(tokens, e) * factors[e]
    return faded


@T.macro
def _store_faded(tokens: Buffer, factors: Buffer, row: Expr) -> None:
    ptx.call("store_block<0>", blocks.rounded(_fade(tokens, factors)).data, row)


def _multiply_level(level: int, keys: Buffer, queries: Buffer, sums: Buffer) -> None:
    for n, (its_level, reader, band) in enumerate(_PRODUCTS):
        if its_level == level:
            operands = sums[4 * n], keys[2 * reader], queries[2 * reader], keys[2 * band]
            T.evaluate(ptx.call("multiply_bands", *map(T.address_of, operands)))


@T.macro
def _join(level: int, factors: _Factors, keys: Buffer, queries: Buffer, sums: Buffer) -> None:
    own, other = T.alloc_local((8,), "float32"), T.alloc_local((8,), "float32")
    for e in tuple(range(8)):
        own[e] = T.Select(_side(level, e), factors.since[e], factors.until[e])
        if level < _IN_BAND:
            other[e] = T.shfl_xor(factors.across[e], 4 << level)
        else:
            other[e] = factors.across[e ^ 2 << level - _IN_BAND]
    _multiply_level(level, _fade(keys, own), _fade(queries, own), sums)
    for e in tuple(range(8)):
        factors.across[e] *= other[e]
        if _side(level, e):
            factors.since[e] *= other[e]
        else:
            factors.until[e] *= other[e]


def _side(level: int, entry: int) -> Expr:
    """Whether this entry's token is in the second of its two groups."""
    if level < _IN_BAND:
        return lane() & 4 << level != 0
    return entry // 2 >> level - _IN_BAND & 1 == 1


@T.macro
def _load_gates(log_decay: Buffer, walk: Walk, turn: Expr, vector: Expr, gates: Buffer) -> None:
    corner = T.meta_var((walk.batch, walk.row(turn) + lane() // 4, walk.head, lane() % 4 * 2))
    start = blocks.offset(log_decay, corner) + 8 * vector
    left = opaque(T.Select(8 * vector < log_decay.shape[3], walk.count(turn), 0))
    for band in T.unroll(4):
        at, inside = start + 8 * band * log_decay.strides[1], 8 * band + lane() // 4 < left
        ptx.call("read_two", T.address_of(gates[2 * band]), log_decay.data, at, inside)


def _entry(reader: int, band: int) -> int:
    """The first of this thread's two for those bands, in a triangle of three blocks."""
    return (reader // 2 + band // 2) * 8 + band % 2 * 4 + reader % 2 * 2


@T.macro
def _keep_diagonal(scores: Buffer) -> Buffer:
    own = T.alloc_local((4,), "float32")
    for band in (0, 1, 2, 3):
        at = _entry(band, band)
        own[band] = T.Select(lane() // 4 % 2 == 0, scores[at], scores[at + 1])
    blocks.pin(own)
    return own


@T.macro
def _gather(sums: Buffer, own: Buffer, overlaps: Buffer, scores: Buffer) -> None:
    for e in tuple(range(24)):
        overlaps[e], scores[e] = 0, own[e // 16 * 2 + e // 2 % 2]
    for n in tuple(range(len(_PRODUCTS))):
        level, reader, band = _PRODUCTS[n]
        for e in (0, 1):
            if True if level >= _IN_BAND else is_parted(level, lane() // 4, lane() % 4 * 2 + e):
                overlaps[_entry(reader, band) + e] = sums[4 * n + e]
                scores[_entry(reader, band) + e] = sums[4 * n + 2 + e]


@T.macro
def fade_tokens(
    stages: Stages, walk: Walk, turn: Expr, log_decay: Buffer, products: tuple[Buffer, Buffer]
) -> None:
    """Put the decays into the overlaps and scores, and fade the chunk's tokens from its start. The
    warp's spare tile gets the keys faded until its end."""
    tile, writers = stages.key_tile(turn), stages.spare_tile(turn % stages.variant.solvers)
    sums, gates = blocks.zeros(len(_PRODUCTS) // 2), T.alloc_local((8,), log_decay.dtype)
    factors = _Factors(*[T.alloc_local((8,), "float32") for _ in range(3)])
    keys, queries = T.alloc_local((4,), "int32"), T.alloc_local((4,), "int32")
    own = _keep_diagonal(products[1])
    _load_gates(log_decay, walk, turn, 0, gates)
    for vector in rolled(WIDTH // 8):
        for e in T.unroll(8):
            factors.since[e] = blocks.exp2(T.cast(gates[e], "float32") * LOG2_E)
            factors.until[e], factors.across[e] = 1, factors.since[e]
        _load_gates(log_decay, walk, turn, vector + 1, gates)
        key_row, query_row = tile.vector(lane(), vector), tile.below(CHUNK).vector(lane(), vector)
        ptx.call("load_block<0, 0>", keys.data, key_row)
        ptx.call("load_block<0, 0>", queries.data, query_row)
        for level in tuple(range(_LEVELS)):
            _join(level, factors, keys, queries, sums)
        _store_faded(keys, factors.since, key_row)
        _store_faded(queries, factors.since, query_row)
        _store_faded(keys, factors.until, writers.vector(lane(), vector))
        if lane() < 4:
            for e in T.vectorized(2):
                at = T.meta_var(WHOLE + 8 * vector + 2 * lane() + e)
                stages.factors[stages.keys.slot(turn), at] = factors.across[e]
    _gather(sums, own, *products)
    T.sync_warp()
