"""All that a decay for each channel changes in the delta rule's scans, for all chunks at once.

It applies the decays to queries and keys, and finds what each token reads of the chunk's others,
as `channel_panel.py` describes. The scans then only decay their state. Memory is the bound.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.language import Buffer, Expr, assume_aligned, copy_layout, strided, warp_size
from tileops_portable.rows.programs.tiling import wide
from tileops_portable.subquadratic.programs import channel_panel as panels
from tileops_portable.subquadratic.programs.chunks import Cut, assert_edges, edges_type
from tileops_portable.subquadratic.programs.corrections import mixes_type
from tileops_portable.subquadratic.programs.tiles import sequence_types, split, start_loading
from tileops_portable.subquadratic.recurrences import PANEL, Layout


def channel_decays_type(width: int) -> Buffer:
    """Each channel's factor over a chunk, and then over its first token: `[B, H, chunks, 2 D]`."""
    return strided("decays", (None, None, None, 2 * width), "float32")


@T.macro
def _add_level(readers: Buffer, keys: Buffer, level: Expr | None, sums: Buffer) -> None:
    """With no `level`, what each token reads of itself."""
    products = T.alloc_fragment(sums.shape, "float32")
    T.gemm(readers, keys, products, transpose_B=True, clear_accum=True)
    for i, j in T.Parallel(*sums.shape):
        counts = i == j if level is None else panels.is_parted(level, i, j)
        sums[i, j] += T.if_then_else(counts, products[i, j], T.float32(0))


def channel_pairs(dtype: str, decay_dtype: str, chunk: int, width: int, layout: Layout) -> Any:
    Q, K = sequence_types(dtype, "q k", "")
    Queries, Readers, Writers = sequence_types(dtype, "queries reading_keys writing_keys", "")
    LogDecay, Edges = panels.channel_gate_type("log_decay", decay_dtype), edges_type(layout)
    Weights, Overlaps = (
        mixes_type(dtype, chunk, "weights"),
        mixes_type("float32", chunk, "overlaps"),
    )
    Decays, shape = channel_decays_type(width), (chunk, PANEL)

    @T.prim_func
    def program(
        q: Q,
        k: K,
        log_decay: LogDecay,
        edges: Edges,
        queries: Queries,
        reading_keys: Readers,
        writing_keys: Writers,
        weights: Weights,
        overlaps: Overlaps,
        decays: Decays,
        scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(panels.PASS_CONFIGS)
        batches, heads, chunks, _ = decays.shape
        cut = Cut(layout, edges, q.shape[1], chunk)
        with T.Kernel(batches * chunks * heads, threads=4 * warp_size()) as item:
            assume_aligned(q, k, log_decay, queries, reading_keys, writing_keys, weights, overlaps)
            q_shared, k_shared = T.alloc_shared(shape, dtype), T.alloc_shared(shape, dtype)
            near_q, near_k = T.alloc_shared(shape, dtype), T.alloc_shared(shape, dtype)
            logs = T.alloc_shared(shape, "float32")
            panel = panels.Panel(q_shared, k_shared, logs, near_q, near_k)
            by_queries = T.alloc_fragment((chunk, chunk), "float32")
            by_keys = T.alloc_fragment((chunk, chunk), "float32")

            rest, head = split(item, heads)
            batch, index = split(rest, chunks)
            row, key_head = cut.row(index), cut.key_head(head, heads, k)
            T.clear(by_queries)
            T.clear(by_keys)
            for part in T.serial(width // PANEL):
                channel = part * PANEL
                start_loading(q, (batch, row, key_head, channel), q_shared)
                start_loading(k, (batch, row, key_head, channel), k_shared)
                T.ptx_commit_group()
                panels.add_up_logs(log_decay, (batch, row, head, channel), logs)
                transfers.finish_loading()
                for i, d in T.Parallel(*shape, loop_layout=copy_layout(shape)):
                    since, key = panel.since_start(i, d), wide(k_shared[i, d])
                    queries[batch, row + i, head, channel + d] = (
                        wide(q_shared[i, d]) * since * scale
                    )
                    reading_keys[batch, row + i, head, channel + d] = key * since
                    writing_keys[batch, row + i, head, channel + d] = key * panel.until_end(i, d)
                for d in T.Parallel(PANEL, coalesced_width=1):
                    decays[batch, head, index, channel + d] = panel.since_start(chunk - 1, d)
                    decays[batch, head, index, width + channel + d] = panel.since_start(0, d)
                _add_level(q_shared, k_shared, None, by_queries)
                for level in T.serial(panels.count_levels(chunk)):
                    panels.fade_to_pivots(panel, level)
                    _add_level(near_q, near_k, level, by_queries)
                    _add_level(near_k, near_k, level, by_keys)
                    T.sync_threads()
            for i, j in T.Parallel(chunk, chunk):
                high = T.cast(by_queries[i, j] * scale, dtype)
                weights[batch, row + i, 2 * head, j] = high
                weights[batch, row + i, 2 * head + 1, j] = by_queries[i, j] * scale - wide(high)
                overlaps[batch, row + i, head, j] = by_keys[i, j]
            assert_edges(cut, "gated_delta_rule", item)

    return program
