"""Copy each token's row to its pairs' places, in order of expert.

Writing the copies is the bound. A block reads a piece of a row once, while the sort still runs,
and then stores it for each of the token's choices.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_portable.assertions import require_each, within
from tileops_portable.authoring import RowTile
from tileops_portable.experts.programs.pairs import AT_ONCE, paired_column, piece_of
from tileops_portable.experts.programs.sort import sort_pairs
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    in_vectors,
    opaque,
    optional,
    strided,
)
from tileops_portable.rows.programs.tiling import alloc_rows


def names_an_expert(ids: Buffer, experts: Expr, first: Expr, last: Expr, thread: Expr) -> Expr:
    """Or is one of the two marks of a skipped pair."""
    return T.Or(first + thread > last, within(ids[first + thread], -1, experts))


def dispatch(
    dtype: str,
    id_dtype: str,
    vector: int,
    scaled: bool,
    sorters: int,
    lanes: int,
    overlap: bool,
    paired: bool,
) -> Any:
    """If `scaled`, each row has float32 scales, which move with it."""
    tokens, pairs, experts, blocks = map(T.dynamic, ("tokens", "pairs", "experts", "blocks"))
    width = in_vectors("vectors", vector)
    X, Rows = strided("x", (tokens, width), dtype), strided("rows", (pairs, width), dtype)
    Ids, Places = T.Tensor((pairs,), id_dtype), T.Tensor((pairs,), "int32")
    Offsets = T.Tensor((experts,), "int32")
    Scales = T.Tensor((tokens, blocks), "float32") if scaled else optional(1, None)
    RowScales = T.Tensor((pairs, blocks), "float32") if scaled else optional(1, None)
    tile = RowTile(lanes, 1, vector)

    @T.prim_func
    def program(
        x: X,
        ids: Ids,
        rows: Rows,
        places: Places,
        offsets: Offsets,
        scales: Scales,
        row_scales: RowScales,
        k: T.int32,
        pieces: T.int32,
    ) -> None:
        T.annotate_pass_configs({**QUICK_PROVER, "tl.disable_thread_storage_sync": True})
        sort_pairs(ids, places, offsets, sorters, overlap)
        with T.Kernel(tokens * pieces, threads=lanes) as block:
            if vector > 1:
                assume_aligned(x, rows)
            values = alloc_rows(tile, dtype)
            chosen = T.alloc_local((AT_ONCE,), "int32")
            token, start = piece_of(block, pieces, tile)
            for i, j in T.Parallel(*tile.shape):
                values[i, j] = x[token, start + (paired_column(j) if paired else j)]
            if start == 0:
                for step in T.serial(T.ceildiv(k, lanes)):
                    first, last = token * k + step * lanes, token * k + k - 1
                    require_each(partial(names_an_expert, ids, experts, first, last), "moe", "ids")
            if overlap:
                T.pdl_sync()
            live = opaque(offsets[experts - 1])
            for step in T.serial(T.ceildiv(k, AT_ONCE)):
                for u in T.unroll(AT_ONCE):
                    choice = step * AT_ONCE + u
                    chosen[u] = T.if_then_else(choice < k, places[token * k + choice], pairs)
                for u in T.unroll(AT_ONCE):
                    place = chosen[u]
                    T.assume(place >= 0)
                    if place < live:
                        for i, j in T.Parallel(*tile.shape):
                            rows[place, start + j] = values[i, j]
                    else:
                        for _, j in T.Parallel(*tile.shape):
                            rows[place, start + j] = T.cast(0, dtype)
                    if scaled:
                        # A piece has more threads than it has scales.
                        for j in T.Parallel(lanes):
                            column = start // vector + j
                            row_scales[place, column] = scales[token, column]

    return program
