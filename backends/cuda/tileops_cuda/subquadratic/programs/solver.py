"""All of a chunk's work that does not depend on the state, in one warp.

The chunk writes `U = M R`, where `R` is its values less what its first state recalls, and `M` is
triangular: see the portable `corrections.py`. Its outputs read `P U`, and its last state gains
`Kᵀ U`. The warp finds the *weights* `P M` and the *writing keys* `Mᵀ K`, with operands in two
parts. Whatever cancels between tokens has then done so, and a scan may round `R` just once.

A triangle is three blocks: the two on its diagonal, and between them the one beside it. Normalising
scales each token's row of a product, so the tiles stay as they are.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.hopper import WARP
from tileops_cuda.subquadratic.delta import CHUNK, WIDTH
from tileops_cuda.subquadratic.programs import blocks, channels
from tileops_cuda.subquadratic.programs.blocks import (
    Parts,
    Tile,
    add_product,
    column_of,
    lane,
    row_of,
)
from tileops_cuda.subquadratic.programs.stages import SCRATCH, WHOLE, Stages, Walk
from tileops_portable.language import Buffer, Expr, opaque
from tileops_portable.subquadratic.programs.decays import in_base_2, lift
from tileops_portable.subquadratic.recurrences import EPSILON

_LOWER = ((0, 0), (1, 0), (1, 1))
_UPPER = ((0, 0), (0, 1), (1, 1))


@dataclass(frozen=True)
class _Gates:
    tensor: Buffer
    """The call's `log_decay`."""
    log: Expr
    beta: Expr
    """Those of this lane's token."""


@dataclass(frozen=True)
class _Products:
    overlaps: Buffer
    """Of the keys with each other."""
    scores: Buffer
    """Of the queries with the keys."""
    squares: Buffer
    """Of the queries with each other, on the diagonal."""


@T.macro
def _multiply_tokens(stages: Stages, tile: Tile) -> _Products:
    found = _Products(blocks.zeros(3), blocks.zeros(3), blocks.zeros(2))
    tokens = T.alloc_local((stages.variant.readers // 4,), "int32")
    keys = T.alloc_local((8,), "int32")
    for strip in T.unroll(WIDTH // 16):
        for block in T.unroll(2):
            tile.load(keys, block, (block, strip), right=True)
        for block in T.unroll(stages.variant.readers // 16):
            tile.load(tokens, block, (block, strip))
        for n in (0, 1, 2):
            add_product(found.overlaps, tokens, keys, (n, *_LOWER[n]))
            if stages.variant.task != "recall":
                add_product(found.scores, tokens, keys, (n, 2 + _LOWER[n][0], _LOWER[n][1]))
            if stages.variant.normalize and n < 2:
                add_product(found.squares, tokens, tokens, (n, 2 + n, 2 + n))
    return found


@T.macro
def _inverse_length(products: Buffer, last_block: int) -> Expr:
    """Of this lane's token, from the diagonal."""
    square = T.alloc_local((1,), "float32")
    square[0] = 0
    for band in T.unroll(4):
        at = T.meta_var(band // 2 * 8 * last_block + band % 2 * 6)
        own = T.Select(lane() // 4 % 2 == 0, products[at], products[at + 1])
        passed = T.shfl_sync(own, lane() % 8 * 4 + lane() % 8 // 2)
        square[0] = T.Select(lane() // 8 == band, passed, square[0])
    found = T.rsqrt(square[0] + EPSILON)
    return found


@T.macro
def _by_row(value: Expr) -> Buffer:
    """Each lane gives its token's, and gets those of its rows."""
    found = T.alloc_local((4,), "float32")
    for n in T.unroll(4):
        found[n] = T.shfl_sync(value, 8 * n + lane() // 4)
    return found


@T.macro
def _by_column(value: Expr) -> Buffer:
    found = T.alloc_local((8,), "float32")
    for n in T.unroll(8):
        found[n] = T.shfl_sync(value, n // 2 * 8 + lane() % 4 * 2 + n % 2)
    return found


def _row(values: Buffer, block: int, entry: Expr) -> Expr:
    return values[2 * block + entry // 2 % 2]


def _column(values: Buffer, block: int, entry: Expr) -> Expr:
    return values[4 * block + entry // 4 * 2 + entry % 2]


@T.macro
def _decay_pairs(found: _Products, log: Expr | None, key_factor: Expr, query_factor: Expr) -> None:
    """The overlaps change sign, and above their diagonal mean nothing."""
    rows, columns = (None, None) if log is None else (_by_row(log), _by_column(log))
    of_keys, of_queries = _by_row(-key_factor), _by_row(query_factor)
    for n in (0, 1, 2):
        i, j = _LOWER[n]
        for e in T.unroll(8):
            decay = 1.0 if log is None else blocks.exp2(_row(rows, i, e) - _column(columns, j, e))
            found.overlaps[8 * n + e] *= decay * _row(of_keys, i, e)
            score = found.scores[8 * n + e] * decay * _row(of_queries, i, e)
            seen = T.meta_var(16 * i + row_of(e) >= 16 * j + column_of(e))
            found.scores[8 * n + e] = T.Select(seen, score, T.float32(0))


@T.macro
def _invert_diagonal(overlaps: Buffer, scratch: Buffer, warp: Expr) -> None:
    """By forward substitution, with a column in each lane. It leaves the inverses transposed."""
    column, row = T.alloc_local((16,), "float32"), T.alloc_local((16,), "float32")
    for n in T.unroll(8):
        for e in T.vectorized(2):
            at = T.meta_var(n % 4 * 2)
            scratch[warp, n // 4 * 16 + row_of(at), column_of(at) + e] = overlaps[
                n // 4 * 16 + at + e
            ]
    T.sync_warp()
    for i in tuple(range(16)):
        column[i] = T.Select(lane() % 16 == i, T.float32(1), T.float32(0))
        for first in tuple(range(0, i, 4)):
            for j in T.vectorized(4):
                row[first + j] = scratch[warp, lane() // 16 * 16 + i, first + j]
        for j in T.unroll(i):
            column[i] += row[j] * column[j]
    T.sync_warp()
    for first in T.unroll(4):
        for i in T.vectorized(4):
            scratch[warp, lane(), 4 * first + i] = column[4 * first + i]
    T.sync_warp()


@T.macro
def _find_mixes(overlaps: Buffer, strength: Expr, scratch: Buffer, warp: Expr) -> Buffer:
    """`Mᵀ`."""
    _invert_diagonal(overlaps, scratch, warp)
    mixes, between, strengths = blocks.zeros(3), blocks.zeros(1), _by_row(strength)
    second = T.alloc_local((8,), "float32")
    for e in T.unroll(8):
        for n in (0, 1):
            inverse = T.meta_var(scratch[warp, 16 * n + row_of(e), column_of(e)])
            mixes[16 * n + e] = inverse * _row(strengths, n, e)
        second[e] = scratch[warp, 16 + column_of(e), row_of(e)]
    add_product(between, blocks.in_parts(mixes), blocks.in_parts(overlaps), (0, 0, 1))
    add_product(mixes, blocks.in_parts(between), blocks.in_parts(second), (1, 0, 0))
    return mixes


@T.macro
def _weigh(scores: Parts, mixes: Parts) -> Buffer:
    weights = blocks.zeros(3)
    for at in ((0, 0, 0), (1, 1, 0), (2, 2, 2), (1, 2, 1)):
        add_product(weights, scores, mixes, at)
    return weights


@T.macro
def _store_triangle(pairs: Buffer, upper: bool, tile: Tile, strip: int, turned: bool) -> None:
    nothing = blocks.rounded(blocks.zeros(1))
    for n in (0, 1, 2):
        tile.store(pairs, n, _place((_UPPER if upper else _LOWER)[n], strip, turned), turned)
    tile.store(nothing, 0, _place((_LOWER if upper else _UPPER)[1], strip, turned))


def _place(block: tuple[int, int], strip: int, turned: bool) -> tuple[int, int]:
    return block[turned], strip + block[not turned]


@T.macro
def _store_weights(task: str, weights: Buffer, tile: Tile) -> None:
    """A row is what one result takes of each token. The backward pass gets two parts."""
    parts = blocks.in_parts(weights)
    _store_triangle(parts.high, task == "recall", tile, 0, task != "output")
    if task != "output":
        _store_triangle(parts.low, task == "recall", tile, 2, True)


@T.macro
def _fade_columns(mixes: Buffer, until_end: Expr) -> Parts:
    faded, factors = T.alloc_local((24,), "float32"), _by_column(until_end)
    for n in (0, 1, 2):
        for e in T.unroll(8):
            faded[8 * n + e] = mixes[8 * n + e] * _column(factors, _UPPER[n][1], e)
    return blocks.in_parts(faded)


@T.macro
def _store_writing_keys(mixes: Parts, keys: Tile, tile: Tile) -> None:
    tokens = T.alloc_local((32,), "int32")
    for panel in T.unroll(2):
        for n in T.unroll(8):
            keys.load(tokens, n, (n % 2, 4 * panel + n // 2), turned=True, right=True)
        sums = blocks.zeros(8)
        for n in (0, 2, 1):
            i, j = _UPPER[n]
            for strip in T.unroll(4):
                add_product(sums, mixes, tokens, (2 * strip + i, n, 2 * strip + j))
        pairs = blocks.rounded(sums)
        for n in T.unroll(8):
            tile.store(pairs, n, (n % 2, 4 * panel + n // 2))


@T.macro
def _solve(
    stages: Stages, walk: Walk, turn: Expr, gates: _Gates, scale: Expr, scratch: Buffer
) -> None:
    variant, slot = T.meta_var(stages.variant), stages.keys.slot(turn)
    keys, solved, count = stages.key_tile(turn), stages.solved_tile(turn), opaque(walk.count(turn))
    log = None if variant.channels else blocks.run_up(gates.log)
    stages.keys.wait_empty(turn)  # Another warp had this slot, and a barrier tells only two laps.
    stages.keys.wait_full(turn)
    if count < CHUNK if variant.packed else False:
        for first in tuple(range(0, variant.readers, CHUNK)):
            blocks.clear_rows(keys.below(first), count, CHUNK)
    found = _multiply_tokens(stages, keys)
    of_key = _inverse_length(found.overlaps, 2) if variant.normalize else 1.0
    of_query = scale * _inverse_length(found.squares, 1) if variant.normalize else scale
    if variant.channels:
        channels.fade_tokens(stages, walk, turn, gates.tensor, (found.overlaps, found.scores))
    _decay_pairs(found, log, gates.beta * of_key * of_key, of_query)
    mixes = _find_mixes(found.overlaps, gates.beta * of_key, scratch, turn % variant.solvers)
    scores, parts = blocks.in_parts(found.scores), blocks.in_parts(mixes)
    weights = mixes if variant.task == "recall" else _weigh(scores, parts)
    since_start = 1.0 if variant.channels else blocks.exp2(log)
    stages.factors[slot, lane()] = -since_start * of_key
    stages.factors[slot, CHUNK + lane()] = since_start * of_query
    if False if variant.channels else lane() == WARP - 1:
        stages.factors[slot, WHOLE] = since_start

    stages.solved.wait_empty(turn)
    _store_weights(variant.task, weights, solved.panel(2))
    if variant.channels:
        _store_writing_keys(parts, stages.spare_tile(turn % variant.solvers), solved)
    else:
        until_end = blocks.exp2(T.shfl_sync(log, WARP - 1) - log)
        _store_writing_keys(_fade_columns(mixes, until_end), keys, solved)
    T.fence_proxy_async()
    stages.solved.commit(turn)


@T.macro
def solve_chunks(
    stages: Stages, walk: Walk, warp: Expr, gates: tuple[Buffer, Buffer], scale: Expr
) -> None:
    """Each turn's gates are loaded during the warp's turn before it."""
    log_decay, beta = T.alloc_local((1,), gates[0].dtype), T.alloc_local((1,), gates[1].dtype)
    solvers = stages.variant.solvers
    scratch = T.alloc_shared((solvers, *SCRATCH), "float32")
    log_decay[0], beta[0] = 0, 0
    for lap in T.serial(T.ceildiv(walk.turns - warp, solvers) + 1):
        turn = opaque((lap - 1) * solvers + warp)
        log, given = in_base_2(log_decay[0]), T.cast(beta[0], "float32")
        strength = given if stages.variant.task == "output" else lift(given)
        log_decay[0], beta[0] = 0, 0
        if T.And(turn + solvers < walk.turns, lane() < walk.count(turn + solvers)):
            row = opaque(walk.row(turn + solvers) + lane())
            beta[0] = gates[1][walk.batch, row, walk.head]
            if not stages.variant.channels:
                log_decay[0] = gates[0][walk.batch, row, walk.head]
        if lap > 0:
            _solve(stages, walk, turn, _Gates(gates[0], log, strength), scale, scratch)
