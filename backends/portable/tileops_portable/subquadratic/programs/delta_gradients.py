"""The delta rule's gradients of `q`, `k` and both gates, for all chunks at once.

With the corrections `U` and the values' gradient `W` from `delta_scan.py`, the rule is linear
attention with values `U`, read twice: by `q` with the output's gradient, and by the next tokens'
`k` with `-W`. Each gradient is the sum of those two readings'. The decay's sums the pairs of tokens
that straddle it, as in `decay_gradient.py`. Reading the recorded states is the bound.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.language import Buffer, Expr, assume_aligned, warp_size
from tileops_portable.rows.programs.tiling import wide
from tileops_portable.subquadratic.programs import delta_terms as terms
from tileops_portable.subquadratic.programs.chunks import Cut, edges_type
from tileops_portable.subquadratic.programs.decays import decays_type
from tileops_portable.subquadratic.programs.tiles import (
    gate_type,
    split,
    start_loading,
    total,
)
from tileops_portable.subquadratic.recurrences import (
    LOG,
    PANEL,
    PLANES,
    SINCE_START,
    UNTIL_END,
    Layout,
)


@T.macro
def _add_up_rows(values: Buffer, table: Buffer, sums: Buffer, which: int) -> None:
    for i, d in T.Parallel(*values.shape):
        table[i, d] = values[i, d]
    T.sync_threads()
    for i in T.Parallel(values.shape[0]):
        sums[which, i] = _row_total(table, i)
    T.sync_threads()


def _row_total(table: Buffer, row: Expr) -> Expr:
    return total(PANEL, lambda d: table[row, d])


def _straddling(table: Buffer, sums: Buffer, whole: Expr, t: Expr) -> Expr:
    """Readers from `t` on, earlier tokens' readers in later chunks, and what only passes by."""
    return total(
        table.shape[0], lambda i: T.Select(t <= i, table[i, t], sums[1, i]) + sums[2, i] * whole
    )


def delta_gradients(
    dtype: str, decay_dtype: str, beta_dtype: str, chunk: int, layout: Layout
) -> Any:
    Q, K, DQ, DK, Grad, Written, Rest, DV, States, Pulls = terms.signature(dtype)
    Decays, Beta = decays_type(chunk), gate_type("beta", "float32")
    DLogDecay, DBeta = gate_type("dlog_decay", decay_dtype), gate_type("dbeta", beta_dtype)
    Edges, square, panel = edges_type(layout), (chunk, chunk), (chunk, PANEL)

    @T.prim_func
    def program(
        q: Q,
        k: K,
        grad: Grad,
        written: Written,
        remainders: Rest,
        dv: DV,
        beta: Beta,
        decays: Decays,
        edges: Edges,
        states: States,
        pulls: Pulls,
        dq: DQ,
        dk: DK,
        dlog_decay: DLogDecay,
        dbeta: DBeta,
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        batches, heads, chunks, _ = decays.shape
        tensors = terms.Scanned(grad, written, remainders, dv, states, pulls)
        with T.Kernel(batches * chunks * heads, threads=4 * warp_size()) as item:
            T.annotate_min_blocks_per_sm(3 if warp_size() == 32 else 1)  # Others hide the loads.
            assume_aligned(q, k, grad, written, remainders, dv, states, pulls, dq, dk)
            q_shared, k_shared = T.alloc_shared(panel, dtype), T.alloc_shared(panel, dtype)
            grads, writes = T.alloc_shared(panel, dtype), T.alloc_shared(panel, dtype)
            dvs = T.alloc_shared(panel, dtype)
            state = T.alloc_shared((PANEL, PANEL), dtype)
            pull = T.alloc_shared((PANEL, PANEL), dtype)
            by_queries, by_keys = T.alloc_shared(square, dtype), T.alloc_shared(square, dtype)
            low_by_queries = T.alloc_shared(square, dtype)
            table = T.alloc_shared((chunk, PANEL + 1), "float32")
            factors = T.alloc_shared((len(PLANES) * chunk,), "float32")
            sums = T.alloc_shared((3, chunk), "float32")
            outputs = T.alloc_fragment(square, "float32")
            recalls = T.alloc_fragment(square, "float32")
            scores = T.alloc_fragment(square, "float32")
            overlaps = T.alloc_fragment(square, "float32")
            of_q, of_k = T.alloc_fragment(panel, "float32"), T.alloc_fragment(panel, "float32")
            recalled = T.alloc_fragment(panel, "float32")
            entering = T.alloc_fragment(panel, "float32")
            leaving = T.alloc_fragment(panel, "float32")
            passing = T.alloc_fragment(panel, "float32")
            tiles = terms.Scanned(grads, writes, k_shared, dvs, state, pull)
            found = terms.Readings(of_q, of_k, recalled, passing)

            record, head = split(item, heads)
            batch, index = split(record, chunks)
            row = Cut(layout, edges, q.shape[1], chunk).row(index)
            for i in T.Parallel(len(PLANES) * chunk):
                factors[i] = decays[batch, head, index, i]
            terms.pair_values(tensors, (batch, row, head, 0), tiles, outputs, recalls)
            terms.store_dbeta(recalls, beta, dbeta, (batch, row, head, 0))
            for i, j in T.Parallel(chunk, chunk):
                decay = T.exp2(factors[LOG * chunk + i] - factors[LOG * chunk + j])
                outputs[i, j] = T.if_then_else(i >= j, outputs[i, j] * decay * scale, T.float32(0))
                recalls[i, j] = T.if_then_else(i > j, -recalls[i, j] * decay, T.float32(0))
            T.copy(outputs, by_queries)
            T.copy(recalls, by_keys)
            for i, j in T.Parallel(chunk, chunk):
                low_by_queries[i, j] = outputs[i, j] - wide(T.cast(outputs[i, j], dtype))

            T.clear(scores)
            T.clear(overlaps)
            T.clear(entering)
            T.clear(leaving)
            T.clear(passing)
            for part in T.serial(T.ceildiv(q.shape[3], PANEL)):
                start_loading(q, (batch, row, head, part * PANEL), q_shared)
                start_loading(k, (batch, row, head, part * PANEL), k_shared)
                terms.read_states(tensors, record, (batch, row, head, part * PANEL), tiles, found)
                for i, d in T.Parallel(chunk, PANEL):
                    since, key = factors[SINCE_START * chunk + i], wide(k_shared[i, d])
                    of_q[i, d] *= since * scale
                    of_k[i, d] *= factors[UNTIL_END * chunk + i]
                    recalled[i, d] *= since
                    entering[i, d] += of_q[i, d] * wide(q_shared[i, d]) - recalled[i, d] * key
                    leaving[i, d] += of_k[i, d] * key
                    of_k[i, d] -= recalled[i, d]
                T.gemm(q_shared, k_shared, scores, transpose_B=True)
                T.gemm(k_shared, k_shared, overlaps, transpose_B=True)
                T.gemm(by_queries, k_shared, of_q)
                T.gemm(low_by_queries, k_shared, of_q)
                T.gemm(by_queries, q_shared, of_k, transpose_A=True)
                T.gemm(by_keys, k_shared, of_k)
                T.gemm(by_keys, k_shared, of_k, transpose_A=True)
                terms.store_panel(of_q, grads, dq, (batch, row, head, part * PANEL))
                terms.store_panel(of_k, writes, dk, (batch, row, head, part * PANEL))
                T.sync_threads()

            _add_up_rows(entering, table, sums, 0)
            _add_up_rows(leaving, table, sums, 1)
            _add_up_rows(passing, table, sums, 2)
            # After the running sum, `table[i, t]` is what `i` reads of all tokens before `t`.
            for i in T.Parallel(chunk):
                table[i, 0] = sums[0, i]
            for i, j in T.Parallel(chunk, chunk):
                term = outputs[i, j] * scores[i, j] + recalls[i, j] * overlaps[i, j]
                table[i, j + 1] = T.if_then_else(j < i, term, T.float32(0))
            T.sync_threads()
            T.cumsum(table, dim=1)
            T.sync_threads()
            for t in T.Parallel(chunk):
                whole = factors[(SINCE_START + 1) * chunk - 1]
                dlog_decay[batch, row + t, head] = _straddling(table, sums, whole, t)

    return program
