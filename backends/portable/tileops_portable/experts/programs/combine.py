"""Add up each token's rows, in order of choice and in float32.

Reading the rows is the bound. A block owns a piece of a token's result, and each thread has the
loads of several choices in flight.
"""

from typing import Any

import tilelang.language as T

from tileops_portable.authoring import RowTile
from tileops_portable.experts.programs.pairs import AT_ONCE, expert_of, piece_of
from tileops_portable.language import (
    QUICK_PROVER,
    assume_aligned,
    in_vectors,
    opaque,
    optional,
    strided,
)
from tileops_portable.rows.programs.tiling import alloc_rows


def combine(
    dtype: str,
    weight_dtype: str | None,
    biased: bool,
    vector: int,
    lanes: int,
    overlap: bool,
    early: bool,
) -> Any:
    tokens, pairs, experts = map(T.dynamic, ("tokens", "pairs", "experts"))
    width = in_vectors("vectors", vector)
    Rows, Out = strided("rows", (pairs, width), dtype), T.Tensor((tokens, width), dtype)
    Places, Offsets = T.Tensor((pairs,), "int32"), T.Tensor((experts,), "int32")
    Weights = optional(pairs, weight_dtype)
    Bias = strided("bias", (experts, width), dtype) if biased else optional(1, None)
    tile = RowTile(lanes, 1, vector)
    columns = tile.shape[1]
    layout = T.Fragment(
        (AT_ONCE, columns),
        forward_thread_fn=lambda u, j: j // vector,
        forward_index_fn=lambda u, j: u * vector + j % vector,
    )

    @T.prim_func
    def program(
        rows: Rows,
        places: Places,
        offsets: Offsets,
        weights: Weights,
        bias: Bias,
        out: Out,
        k: T.int32,
        pieces: T.int32,
    ) -> None:
        T.annotate_pass_configs(QUICK_PROVER)
        with T.Kernel(tokens * pieces, threads=lanes) as block:
            if vector > 1:
                assume_aligned(rows, bias)
            values = T.alloc_fragment((AT_ONCE, columns), dtype)
            T.annotate_layout({values: layout})
            sums = alloc_rows(tile, "float32")
            chosen = T.alloc_local((AT_ONCE,), "int32")
            factors = T.alloc_local((AT_ONCE,), "float32")
            token, start = piece_of(block, pieces, tile)
            T.clear(sums)
            if overlap and not early:
                T.pdl_sync()
            live = opaque(offsets[experts - 1])
            for step in T.serial(T.ceildiv(k, AT_ONCE)):
                for u in T.unroll(AT_ONCE):
                    chosen[u] = places[token * k + step * AT_ONCE + u]
                    if weight_dtype is None:
                        factors[u] = 1
                    else:
                        factors[u] = weights[token * k + step * AT_ONCE + u]
                if early:
                    T.pdl_sync()
                for u in T.unroll(AT_ONCE):
                    # A skipped pair reads past the last row, which gives 0.
                    kept = T.And(step * AT_ONCE + u < k, chosen[u] < live)
                    place = opaque(T.if_then_else(kept, chosen[u], pairs))
                    T.assume(place >= 0)
                    factors[u] = T.if_then_else(kept, factors[u], T.float32(0))
                    for j in T.Parallel(columns):
                        values[u, j] = rows[place, start + j]
                    if biased:
                        expert = expert_of(offsets, place)
                        for j in T.Parallel(columns):
                            sums[0, j] += T.cast(bias[expert, start + j], "float32") * factors[u]
                for u in T.unroll(AT_ONCE):
                    for j in T.Parallel(columns):
                        sums[0, j] += T.cast(values[u, j], "float32") * factors[u]
            for i, j in T.Parallel(*tile.shape):
                out[token, start + j] = sums[i, j]

    return program
