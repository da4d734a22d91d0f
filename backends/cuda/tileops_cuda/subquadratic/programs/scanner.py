"""A warpgroup's turn at one chunk, which `solver.py` has made two dependent products.

It holds 64 value channels of the state, transposed, and so the state and the values are the left
operands of every product. Backwards, the state is its own gradient, and the values the outputs'.
"""

from dataclasses import dataclass

import tilelang.language as T

from tileops_cuda.subquadratic.delta import CHUNK
from tileops_cuda.subquadratic.programs import blocks
from tileops_cuda.subquadratic.programs.blocks import (
    Tile,
    begin,
    column_of,
    finish,
    pin,
    start_product,
    warp,
)
from tileops_cuda.subquadratic.programs.stages import WHOLE, Stages
from tileops_portable.language import Buffer, Expr


@dataclass(frozen=True)
class Turn:
    stages: Stages
    number: Expr
    step: Expr
    """In the ring of values."""
    count: Expr
    keys: Tile
    solved: Tile
    values: Tile

    def factor(self, index: Expr) -> Expr:
        return self.stages.factors[self.stages.keys.slot(self.number), index]


@T.macro
def _read_values(turn: Turn, state: Buffer) -> Buffer:
    """The state decays first: without the barrier's branch, ptxas would move a wait above it."""
    pairs, whole = T.alloc_local((CHUNK // 4,), "int32"), T.alloc_local((2,), "float32")
    whole[0], whole[1] = turn.factor(WHOLE), turn.factor(WHOLE)
    for n in T.unroll(state.shape[0] // 4):
        if turn.stages.variant.channels:
            for e in T.vectorized(2):
                whole[e] = turn.factor(WHOLE + column_of(4 * n) + e)
        for e in T.unroll(4):
            state[4 * n + e] *= whole[e % 2]
    pin(state)
    turn.stages.values.wait_full(turn.step)
    for block in T.unroll(2):
        turn.values.load(pairs, block, (block, warp()), True)
    if turn.stages.variant.packed:
        for i in T.unroll(CHUNK // 4):
            left = turn.count - column_of(2 * i)
            pairs[i] = pairs[i] & T.Select(left > 1, -1, T.Select(left > 0, 0xFFFF, 0))
    return pairs


@T.macro
def _read_factors(turn: Turn) -> Buffer:
    """Those of this thread's columns."""
    factors = T.alloc_local((turn.stages.variant.readers // 4,), "float32")
    for n in T.unroll(factors.shape[0] // 2):
        for e in T.vectorized(2):
            factors[2 * n + e] = turn.factor(column_of(4 * n) + e)
    return factors


def _at(factors: Buffer, entry: Expr) -> Expr:
    return factors[entry // 4 * 2 + entry % 2]


@T.macro
def _store_results(turn: Turn, *parts: Buffer) -> None:
    for part in tuple(range(len(parts))):
        for block in T.unroll(2):
            turn.values.panel(part).store(parts[part], block, (block, warp()), True)
    T.sync_warp()
    turn.stages.values.release(turn.step)


@T.macro
def forwards(turn: Turn, state: Buffer, held: Buffer) -> None:
    """It gives outputs, or for the backward pass the corrections in two parts."""
    stages, recalls = T.meta_var(turn.stages), T.meta_var(turn.stages.variant.task == "recall")
    readings = T.alloc_local((stages.variant.readers // 2,), "float32")
    results, misses = (T.alloc_local((CHUNK // 2,), "float32") for _ in range(2))
    begin(held)
    start_product(readings, held, turn.keys, fresh=True)
    T.warpgroup_commit_batch()
    factors, values = _read_factors(turn), _read_values(turn, state)
    finish(readings)
    for e in T.unroll(CHUNK // 2):
        misses[e] = blocks.entry_of(values, e) + readings[e] * _at(factors, e)
        results[e] = 0 if recalls else readings[CHUNK // 2 + e] * _at(factors, CHUNK // 2 + e)
    pairs = blocks.rounded(misses)
    begin(pairs, results, state)
    start_product(results, pairs, turn.solved.panel(2))
    if recalls:
        start_product(results, pairs, turn.solved.panel(2), strip=2)
    T.warpgroup_commit_batch()
    start_product(state, pairs, turn.solved, down=True)
    T.warpgroup_commit_batch()
    T.wait_wgmma(1)
    pin(results)
    parts = blocks.in_parts(results)
    _store_results(turn, *(parts.high, parts.low)[: 1 + recalls])
    finish(state)
    stages.solved.release(turn.number)
    stages.keys.release(turn.number)


@T.macro
def backwards(turn: Turn, state: Buffer, held: Buffer) -> None:
    """It gives the values' gradient, whose sum may undo the state, and so takes two parts."""
    results, scaled = (T.alloc_local((CHUNK // 2,), "float32") for _ in range(2))
    grads = _read_values(turn, state)
    begin(held, grads)
    start_product(results, held, turn.solved, fresh=True)
    for strip in (0, 2):
        start_product(results, grads, turn.solved.panel(2), strip=strip)
    T.warpgroup_commit_batch()
    factors = _read_factors(turn)
    for e in T.unroll(CHUNK // 2):
        scaled[e] = blocks.entry_of(grads, e) * _at(factors, CHUNK // 2 + e)
    of_queries = blocks.rounded(scaled)
    finish(results)
    for e in T.unroll(CHUNK // 2):
        scaled[e] = results[e] * _at(factors, e)
    of_keys = blocks.in_parts(scaled)
    begin(of_queries, of_keys.high, of_keys.low, state)
    start_product(state, of_queries, turn.keys.below(CHUNK), down=True)
    start_product(state, of_keys.high, turn.keys, down=True)
    start_product(state, of_keys.low, turn.keys, down=True)
    T.warpgroup_commit_batch()
    turn.stages.solved.release(turn.number)
    _store_results(turn, blocks.rounded(results))
    finish(state)
    turn.stages.keys.release(turn.number)
