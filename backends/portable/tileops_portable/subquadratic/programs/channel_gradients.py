"""`delta_gradients.py` for a decay in each channel, by the levels of `channel_panel.py`.

A pair's term belongs to the decays of the tokens that it straddles. So it is added at the reader
and taken away at the token that is read, and a running sum from the chunk's end gives the gradient.
A token's reading of itself straddles none. It is left out, or with steep decays its rounding would
drown the rest.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.language import Buffer, Expr, assume_aligned, copy_layout, warp_size
from tileops_portable.rows.programs.tiling import wide
from tileops_portable.subquadratic.programs import channel_panel as panels
from tileops_portable.subquadratic.programs import delta_terms as terms
from tileops_portable.subquadratic.programs.chunks import Cut, edges_type
from tileops_portable.subquadratic.programs.tiles import gate_type, split, start_loading, total
from tileops_portable.subquadratic.recurrences import PANEL, Layout


def _column_total(table: Buffer, d: Expr) -> Expr:
    return total(table.shape[0], lambda i: table[i, d])


@T.macro
def _pass_through_ends(
    panel: panels.Panel, found: terms.Readings, scale: Expr, table: Buffer, net: Buffer
) -> Buffer:
    """Apply the decays to the states' readings. It gives the terms whose reader lies in a later
    chunk, summed for each token that they straddle."""
    chunk = T.meta_var(int(table.shape[0]))
    # Not a fragment, of which several threads would hold each entry, and race through the table.
    running = T.alloc_shared((PANEL,), "float32")
    straddling = T.alloc_fragment(table.shape, "float32")
    for c, d in T.Parallel(*table.shape, loop_layout=copy_layout(table.shape)):
        table[c, d] = found.passing[c, d]
    T.sync_threads()
    for d in T.Parallel(PANEL, coalesced_width=1):
        running[d] = _column_total(table, d) * panel.since_start(chunk - 1, d)
    T.sync_threads()
    for i, d in T.Parallel(*table.shape):
        since, key = panel.since_start(i, d), wide(panel.k[i, d])
        found.of_q[i, d] *= since * scale
        found.of_k[i, d] *= panel.until_end(i, d)
        net[i, d] = found.of_q[i, d] * wide(panel.q[i, d]) - found.recalled[i, d] * since * key
        table[i, d] = found.of_k[i, d] * key
        found.of_k[i, d] -= found.recalled[i, d] * since
    T.sync_threads()
    for d in T.Parallel(PANEL, coalesced_width=1):
        for t in T.serial(chunk):
            leaving = table[t, d]
            table[t, d] = running[d]
            running[d] += leaving
    T.sync_threads()
    for i, d in T.Parallel(*table.shape, loop_layout=copy_layout(table.shape)):
        straddling[i, d] = table[i, d]
    return straddling


@T.macro
def _add_level(
    panel: panels.Panel,
    level: Expr,
    weights: tuple[Buffer, Buffer],
    found: terms.Readings,
    net: Buffer,
) -> None:
    """Readers and the tokens that they read are different rows, so one sum serves both."""
    to_q, to_k = T.alloc_fragment(net.shape, "float32"), T.alloc_fragment(net.shape, "float32")
    panels.fade_to_pivots(panel, level)
    T.gemm(weights[0], panel.near_k, to_q, clear_accum=True)
    T.gemm(weights[1], panel.near_k, to_k, clear_accum=True)
    T.gemm(weights[0], panel.near_q, to_k, transpose_A=True)
    T.gemm(weights[1], panel.near_k, to_k, transpose_A=True)
    for i, d in T.Parallel(*net.shape):
        factor = panel.to_pivot(level, i, d)
        found.of_q[i, d] += to_q[i, d] * factor
        found.of_k[i, d] += to_k[i, d] * factor
        of_key = to_k[i, d] * wide(panel.near_k[i, d]) * panels.side(level, i)
        net[i, d] += to_q[i, d] * wide(panel.near_q[i, d]) + of_key
    T.sync_threads()


def channel_gradients(
    dtype: str, decay_dtype: str, beta_dtype: str, chunk: int, layout: Layout
) -> Any:
    Q, K, DQ, DK, Grad, Written, Rest, DV, States, Pulls = terms.signature(dtype)
    LogDecay, DLogDecay = (panels.channel_gate_type(n, decay_dtype) for n in ("decay", "ddecay"))
    Beta, DBeta = gate_type("beta", "float32"), gate_type("dbeta", beta_dtype)
    Edges, square, shape = edges_type(layout), (chunk, chunk), (chunk, PANEL)

    @T.prim_func
    def program(
        q: Q,
        k: K,
        grad: Grad,
        written: Written,
        remainders: Rest,
        dv: DV,
        beta: Beta,
        log_decay: LogDecay,
        edges: Edges,
        states: States,
        pulls: Pulls,
        dq: DQ,
        dk: DK,
        dlog_decay: DLogDecay,
        dbeta: DBeta,
        scale: T.float32,
        chunks: T.int32,
    ) -> None:
        T.annotate_pass_configs(panels.PASS_CONFIGS)
        tensors = terms.Scanned(grad, written, remainders, dv, states, pulls)
        cut = Cut(layout, edges, q.shape[1], chunk)
        with T.Kernel(states.shape[0] * q.shape[2], threads=4 * warp_size()) as item:
            assume_aligned(q, k, grad, written, remainders, dv, states, pulls, dq, dk)
            assume_aligned(log_decay, dlog_decay)
            q_shared, k_shared = T.alloc_shared(shape, dtype), T.alloc_shared(shape, dtype)
            grads, writes = T.alloc_shared(shape, dtype), T.alloc_shared(shape, dtype)
            dvs = T.alloc_shared(shape, dtype)
            state = T.alloc_shared((PANEL, PANEL), dtype)
            pull = T.alloc_shared((PANEL, PANEL), dtype)
            by_queries, by_keys = T.alloc_shared(square, dtype), T.alloc_shared(square, dtype)
            logs, table = T.alloc_shared(shape, "float32"), T.alloc_shared(shape, "float32")
            own = T.alloc_shared((chunk,), "float32")
            outputs = T.alloc_fragment(square, "float32")
            recalls = T.alloc_fragment(square, "float32")
            of_q, of_k = T.alloc_fragment(shape, "float32"), T.alloc_fragment(shape, "float32")
            recalled = T.alloc_fragment(shape, "float32")
            passing, net = T.alloc_fragment(shape, "float32"), T.alloc_fragment(shape, "float32")
            tiles = terms.Scanned(grads, writes, k_shared, dvs, state, pull)
            found = terms.Readings(of_q, of_k, recalled, passing)
            panel = panels.Panel(q_shared, k_shared, logs, grads, writes)

            record, head = split(item, q.shape[2])
            batch, index = split(record, chunks)
            row = cut.row(index)
            terms.pair_values(tensors, (batch, row, head, 0), tiles, outputs, recalls)
            terms.store_dbeta(recalls, beta, dbeta, (batch, row, head, 0))
            for i, j in T.Parallel(*square):
                if i == j:
                    own[i] = outputs[i, j] * scale
            for part in T.serial(T.ceildiv(q.shape[3], PANEL)):
                place = T.meta_var((batch, row, head, part * PANEL))
                start_loading(q, place, q_shared)
                start_loading(k, place, k_shared)
                panels.add_up_logs(log_decay, place, logs)
                T.clear(passing)
                terms.read_states(tensors, record, place, tiles, found)
                straddling = _pass_through_ends(panel, found, scale, table, net)
                for level in T.serial(panels.count_levels(chunk)):
                    for i, j in T.Parallel(*square):
                        parted = panels.is_parted(level, i, j)
                        by_queries[i, j] = T.if_then_else(
                            parted, outputs[i, j] * scale, T.float32(0)
                        )
                        by_keys[i, j] = T.if_then_else(parted, -recalls[i, j], T.float32(0))
                    _add_level(panel, level, (by_queries, by_keys), found, net)
                for i, d in T.Parallel(*shape):
                    of_q[i, d] += own[i] * wide(k_shared[i, d])
                    of_k[i, d] += own[i] * wide(q_shared[i, d])
                    table[i, d] = net[i, d]
                terms.store_panel(of_q, grads, dq, place)
                for d in T.Parallel(PANEL, coalesced_width=1):
                    for t in T.serial(1, chunk):
                        table[chunk - 1 - t, d] += table[chunk - t, d]
                terms.store_panel(of_k, writes, dk, place)
                for i, d in T.Parallel(*shape, loop_layout=copy_layout(shape)):
                    dlog_decay[batch, row + i, head, part * PANEL + d] = (
                        table[i, d] + straddling[i, d]
                    )
                T.sync_threads()

    return program
