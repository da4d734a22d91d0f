"""Sort a few pairs and copy their tokens' rows, in one launch.

Latency is the bound. A pair's place is the number of pairs that sort before it, which each warp
counts for itself while its piece of the row is on its way. More blocks count the offsets.
"""

from functools import partial
from typing import Any

import tilelang.language as T

from tileops_cuda.experts.packed import FEW_PAIRS, LANES
from tileops_cuda.hopper import WARP
from tileops_portable.assertions import require_each
from tileops_portable.experts.programs.dispatch import names_an_expert
from tileops_portable.experts.programs.pairs import paired_column
from tileops_portable.experts.programs.sort import key_of
from tileops_portable.language import (
    QUICK_PROVER,
    Buffer,
    Expr,
    assume_aligned,
    divide,
    in_vectors,
    opaque,
    strided,
)
from tileops_portable.matmul.gemm import ALIGN

_PASS_CONFIGS = {**QUICK_PROVER, "tl.disable_safe_memory_legalize": True}


@T.macro
def _count_before(ids: Buffer, experts: Expr, key: Expr, pair: Expr) -> Expr:
    count = T.alloc_local((1,), "int32")
    count[0] = 0
    for turn in T.unroll(FEW_PAIRS // WARP):
        other = turn * WARP + T.get_thread_binding() % WARP
        count[0] += T.cast(
            key_of(ids, other, experts) < key + T.cast(other < pair, "int32"), "int32"
        )
    return opaque(T.call_extern("int32", "__reduce_add_sync", -1, count[0]))


def dispatch_few(dtype: str, id_dtype: str, paired: bool) -> Any:
    tokens, pairs, experts = map(T.dynamic, ("tokens", "pairs", "experts"))
    width = in_vectors("vectors", ALIGN)
    X, Rows = strided("x", (tokens, width), dtype), T.Tensor((pairs, width), dtype)
    Ids, Places = T.Tensor((pairs,), id_dtype), T.Tensor((pairs,), "int32")
    Offsets = T.Tensor((experts,), "int32")
    warps, pieces = LANES // WARP, T.ceildiv(width, LANES * ALIGN)

    @T.prim_func
    def program(x: X, ids: Ids, rows: Rows, places: Places, offsets: Offsets, k: T.int32) -> None:
        T.annotate_pass_configs(_PASS_CONFIGS)
        with T.Kernel(pairs + T.ceildiv(experts, warps), pieces, threads=LANES) as (pair, piece):
            assume_aligned(x)
            thread, values = T.get_thread_binding(), T.alloc_local((ALIGN,), dtype)
            column, token = (piece * LANES + thread) * ALIGN, divide(pair, k)
            T.pdl_sync()
            T.pdl_trigger()  # Not before, since the next launch reads the ids without waiting.
            if pair < pairs:
                first = opaque(T.min(column, width - ALIGN))
                for i in T.unroll(ALIGN):
                    values[i] = x[
                        token, paired_column(first) + paired_column(i) if paired else first + i
                    ]
                place = _count_before(ids, experts, opaque(key_of(ids, pair, experts)), pair)
                if column < width:
                    for i in T.vectorized(ALIGN):
                        rows[place, column + i] = values[i]
                if column == 0:
                    places[pair] = place
            elif piece == 0:
                expert = (pair - pairs) * warps + thread // WARP
                end = _count_before(ids, experts, expert + 1, 0)
                if T.And(expert < experts, thread % WARP == 0):
                    offsets[expert] = end
                if pair == pairs:
                    for first_id in tuple(range(0, FEW_PAIRS, LANES)):
                        require_each(
                            partial(names_an_expert, ids, experts, first_id, pairs - 1),
                            "moe",
                            "ids",
                        )

    return program
