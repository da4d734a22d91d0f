"""The part of the delta rule that does not depend on the state, for all chunks at once.

Token `i` writes `u_i = beta_i (r_i - Σ_{j<i} decay_ij (k_i·k_j) u_j)`, where `r_i` is its value
less what the chunk's first state recalls for its key. So `u = M r` for a triangular `M`, which
this program finds by forward substitution in float32, a column in each thread's registers.

Where keys are alike, each correction mostly undoes the earlier ones, but not their roundings. So
`M`, the corrections and the weights that sum them are each held as a high and a low part.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.attention.programs import transfers
from tileops_portable.language import (
    Buffer,
    assume_aligned,
    copy_layout,
    optional,
    strided,
    warp_size,
)
from tileops_portable.subquadratic.programs.chunks import Cut, edges_type
from tileops_portable.subquadratic.programs.decays import decays_type
from tileops_portable.subquadratic.programs.tiles import (
    Place,
    gate_type,
    sequence_types,
    split,
    start_loading,
)
from tileops_portable.subquadratic.recurrences import LOG, PANEL, Layout


def mixes_type(dtype: str, chunk: int, name: str = "mixes") -> Buffer:
    """Each token's row of `M`, high part and then low: `[B, S, 2 * H, chunk]`."""
    return strided(name, (None, None, None, chunk), dtype)


def _by_column(fragment: Buffer) -> Buffer:
    return T.Fragment(
        fragment.shape, forward_thread_fn=lambda c, i: c, forward_index_fn=lambda c, i: i
    )


@T.macro
def _multiply_keys(k: Buffer, place: Place, products: Buffer) -> None:
    k_shared = T.alloc_shared((products.shape[0], PANEL), k.dtype)
    T.clear(products)
    for panel in T.serial(T.ceildiv(k.shape[3], PANEL)):
        start_loading(k, (*place[:3], panel * PANEL), k_shared)
        T.ptx_commit_group()
        transfers.finish_loading()
        T.gemm(k_shared, k_shared, products, transpose_B=True)
        T.sync_threads()


def chunk_corrections(
    dtype: str, beta_dtype: str, chunk: int, layout: Layout, channels: bool
) -> Any:
    """With a decay for each of the `channels`, `k` is the keys' overlaps, decays and all,
    and `count` is that of the chunks in a row."""
    K = mixes_type("float32", chunk, "k") if channels else sequence_types(dtype, "k", "")[0]
    Beta, Edges = gate_type("beta", beta_dtype), edges_type(layout)
    Decays = optional(1, None) if channels else decays_type(chunk)
    Mixes = mixes_type(dtype, chunk)
    threads = max(chunk, warp_size())

    @T.prim_func
    def program(
        k: K, beta: Beta, decays: Decays, edges: Edges, mixes: Mixes, count: T.int32
    ) -> None:
        T.annotate_pass_configs(transfers.PASS_CONFIGS)
        batches, heads, chunks = (k.shape[0], k.shape[2], count) if channels else decays.shape[:3]
        cut = Cut(layout, edges, k.shape[1], chunk)
        with T.Kernel(batches * chunks * heads, threads=threads) as item:
            assume_aligned(k, mixes)
            overlaps = T.alloc_shared((chunk, chunk + 4), "float32")
            solution = T.alloc_shared((2, chunk, threads), dtype)
            logs = T.alloc_shared((chunk,), "float32")
            betas = T.alloc_shared((chunk,), "float32")
            products = T.alloc_fragment((chunk, chunk), "float32")
            columns = T.alloc_fragment((threads, chunk), "float32")
            solved = T.alloc_fragment((threads,), "float32")
            below = T.alloc_fragment((threads, chunk - 1), "float32")
            T.annotate_layout({columns: _by_column(columns), below: _by_column(below)})

            rest, head = split(item, heads)
            batch, index = split(rest, chunks)
            row, key_head = cut.row(index), cut.key_head(head, heads, k)
            for i in T.Parallel(chunk):
                logs[i] = 0 if channels else decays[batch, head, index, LOG * chunk + i]
                betas[i] = beta[batch, row + i, head]
            if channels:
                for j, i in T.Parallel(chunk, chunk):
                    products[j, i] = k[batch, row + i, head, j]
                T.sync_threads()
            else:
                _multiply_keys(k, (batch, row, key_head, 0), products)
            # Row `j` starts with token `j + 1`. What follows the chunk's last token is never used.
            for j, i in T.Parallel(chunk, chunk):
                overlap = products[j, i] * betas[i] * T.exp2(logs[i] - logs[j])
                overlaps[j, (i + chunk - 1 - j) % chunk] = overlap
            for c, i in T.Parallel(threads, chunk):
                columns[c, i] = T.if_then_else(i == c, betas[i], T.float32(0))
            T.sync_threads()
            # Each turn moves a column up by one, so that the loop indexes no register by `j`.
            for j in T.serial(chunk):
                for c in T.Parallel(threads):
                    solved[c] = columns[c, 0]
                    high = T.cast(solved[c], dtype)
                    solution[0, j, c] = high
                    solution[1, j, c] = solved[c] - T.cast(high, "float32")
                for c, i in T.Parallel(threads, chunk - 1):
                    below[c, i] = columns[c, i + 1] - overlaps[j, i] * solved[c]
                for c, i in T.Parallel(threads, chunk - 1):
                    columns[c, i] = below[c, i]
            T.sync_threads()
            for part in (0, 1):
                for i, c in T.Parallel(chunk, chunk, loop_layout=copy_layout((chunk, chunk))):
                    mixes[batch, row + i, 2 * head + part, c] = solution[part, i, c]

    return program
