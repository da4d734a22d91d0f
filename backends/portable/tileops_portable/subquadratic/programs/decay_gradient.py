"""The gradient of linear attention's log decay, for all chunks at once. Memory is the bound.

Token `t`'s decay scales what each `i >= t` reads of each `j < t`, so its gradient is the sum of
those pairs' terms. Either of `i` and `j` may lie outside `t`'s chunk, where the states that the
scans recorded stand for all such tokens. The shorter formula, a running sum of `q·dq - k·dk`,
cancels terms that are far larger than the result when the decay is steep.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.attention.programs.forward import BY_ROWS
from tileops_portable.language import Buffer, Expr, assume_aligned, warp_size
from tileops_portable.subquadratic.programs.chunks import Cut, edges_type
from tileops_portable.subquadratic.programs.decays import decays_type
from tileops_portable.subquadratic.programs.scan import history_type, history_units_type
from tileops_portable.subquadratic.programs.tiles import (
    gate_type,
    sequence_types,
    split,
    start_loading,
    total,
)
from tileops_portable.subquadratic.programs.units import from_units
from tileops_portable.subquadratic.recurrences import (
    LOG,
    PANEL,
    PLANES,
    SINCE_START,
    UNTIL_END,
    Layout,
    needs_units,
)

_BAND = 16


def _row_total(table: Buffer, row: Expr, columns: int) -> Expr:
    return total(columns, lambda j: table[row, j])


def _column_total(table: Buffer, earlier: Buffer, t: Expr) -> Expr:
    return total(earlier.shape[0], lambda i: T.if_then_else(t <= i, table[i, t], earlier[i]))


def _vector_total(vector: Buffer) -> Expr:
    return total(vector.shape[0], lambda i: vector[i])


@T.macro
def _sum_rows(terms: Buffer, table: Buffer, sums: Buffer) -> None:
    for i, j in T.Parallel(*terms.shape):
        table[i, j] = terms[i, j]
    T.sync_threads()
    for i in T.Parallel(terms.shape[0]):
        sums[i] = _row_total(table, i, terms.shape[1])
    T.sync_threads()


@T.macro
def _add_readings(
    keys: Buffer, state: Buffer, units: Buffer | None, values: Buffer, terms: Buffer
) -> None:
    """Row `i` of `terms` then adds up to `keys_i state values_i` more."""
    rows, lanes = map(int, terms.shape)
    readings = T.alloc_fragment((rows, PANEL), "float32")
    T.gemm(values, state, readings, transpose_B=True, policy=BY_ROWS, clear_accum=True)
    for i, d in T.Parallel(rows, PANEL):
        readings[i, d] *= from_units(T.cast(keys[i, d], "float32"), units, d)
    for i, lane in T.Parallel(rows, lanes):
        for group in T.unroll(PANEL // lanes):
            terms[i, lane] += readings[i, group * lanes + lane]


def decay_gradient(dtype: str, decay_dtype: str, chunk: int, layout: Layout) -> Any:
    Q, K, V, Grad = sequence_types(dtype, "q k", "v grad")
    States, Pulls = history_type("states", dtype), history_type("pulls", dtype)
    StateUnits, PullUnits = (history_units_type(n, dtype) for n in ("all_states", "all_pulls"))
    Decays, Result = decays_type(chunk), gate_type("result", decay_dtype)
    Edges = edges_type(layout)
    lanes = warp_size() // 4  # The width of a tensor-core tile.

    @T.prim_func
    def program(
        q: Q,
        k: K,
        v: V,
        grad: Grad,
        decays: Decays,
        edges: Edges,
        states: States,
        all_state_units: StateUnits,
        pulls: Pulls,
        all_pull_units: PullUnits,
        result: Result,
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        batches, heads, chunks, _ = decays.shape
        with T.Kernel(batches * chunks * heads, threads=chunk // 16 * warp_size()) as item:
            T.annotate_min_blocks_per_sm(3)  # Other blocks hide the loads.
            assume_aligned(q, k, v, grad, states, pulls)
            q_shared = T.alloc_shared((chunk, PANEL), dtype)
            k_shared = T.alloc_shared((chunk, PANEL), dtype)
            v_shared = T.alloc_shared((chunk, PANEL), dtype)
            grad_shared = T.alloc_shared((chunk, PANEL), dtype)
            state = T.alloc_shared((PANEL, PANEL), dtype)
            pull = T.alloc_shared((PANEL, PANEL), dtype)
            state_units = T.alloc_shared((PANEL,), "float32") if needs_units(dtype) else None
            pull_units = T.alloc_shared((PANEL,), "float32") if needs_units(dtype) else None
            table = T.alloc_shared((chunk, PANEL + 1), "float32")
            factors = T.alloc_shared((len(PLANES) * chunk,), "float32")
            entering = T.alloc_shared((chunk,), "float32")
            leaving = T.alloc_shared((chunk,), "float32")
            passing = T.alloc_shared((_BAND,), "float32")
            scores = T.alloc_fragment((chunk, chunk), "float32")
            dots = T.alloc_fragment((chunk, chunk), "float32")
            entering_terms = T.alloc_fragment((chunk, lanes), "float32")
            leaving_terms = T.alloc_fragment((chunk, lanes), "float32")
            passing_terms = T.alloc_fragment((_BAND, PANEL), "float32")

            record, head = split(item, heads)
            batch, index = split(record, chunks)
            row = Cut(layout, edges, q.shape[1], chunk).row(index)
            for i in T.Parallel(len(PLANES) * chunk):
                factors[i] = decays[batch, head, index, i]
            T.clear(scores)
            T.clear(dots)
            T.clear(entering_terms)
            T.clear(leaving_terms)
            T.clear(passing_terms)
            for panel in T.serial(T.ceildiv(q.shape[3], PANEL)):
                start_loading(q, (batch, row, head, panel * PANEL), q_shared)
                start_loading(k, (batch, row, head, panel * PANEL), k_shared)
                if needs_units(dtype):
                    for d in T.Parallel(PANEL):
                        state_units[d] = all_state_units[record, panel * PANEL + d, head, 0]
                        pull_units[d] = all_pull_units[record, panel * PANEL + d, head, 0]
                for v_panel in T.serial(T.ceildiv(v.shape[3], PANEL)):
                    start_loading(v, (batch, row, head, v_panel * PANEL), v_shared)
                    start_loading(grad, (batch, row, head, v_panel * PANEL), grad_shared)
                    start_loading(states, (record, panel * PANEL, head, v_panel * PANEL), state)
                    start_loading(pulls, (record, panel * PANEL, head, v_panel * PANEL), pull)
                    T.ptx_commit_group()
                    transfers.finish_loading()
                    if v_panel == 0:
                        T.gemm(q_shared, k_shared, scores, transpose_B=True)
                    if panel == 0:
                        T.gemm(grad_shared, v_shared, dots, transpose_B=True)
                    _add_readings(q_shared, state, state_units, grad_shared, entering_terms)
                    _add_readings(k_shared, pull, pull_units, v_shared, leaving_terms)
                    for band in T.unroll(PANEL // _BAND):
                        for d, c in T.Parallel(_BAND, PANEL):
                            at = band * _BAND + d
                            held = from_units(T.cast(state[at, c], "float32"), state_units, at)
                            pulled = from_units(T.cast(pull[at, c], "float32"), pull_units, at)
                            passing_terms[d, c] += held * pulled
                    T.sync_threads()
            _sum_rows(entering_terms, table, entering)
            _sum_rows(leaving_terms, table, leaving)
            _sum_rows(passing_terms, table, passing)

            # After the running sum, `table[i, t]` is what `i` reads of all tokens before `t`.
            for i in T.Parallel(chunk):
                table[i, 0] = entering[i] * scale * factors[SINCE_START * chunk + i]
                leaving[i] *= factors[UNTIL_END * chunk + i]
            for i, j in T.Parallel(chunk, chunk):
                decay = T.exp2(factors[LOG * chunk + i] - factors[LOG * chunk + j])
                term = scores[i, j] * dots[i, j] * scale * decay
                table[i, j + 1] = T.if_then_else(j < i, term, T.float32(0))
            T.sync_threads()
            T.cumsum(table, dim=1)
            T.sync_threads()
            for t in T.Parallel(chunk):
                across = _vector_total(passing) * factors[SINCE_START * chunk + chunk - 1]
                result[batch, row + t, head] = _column_total(table, leaving, t) + across

    return program
