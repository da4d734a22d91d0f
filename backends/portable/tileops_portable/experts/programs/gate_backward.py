"""The backward of a pair's gate and routing weight. Memory is the bound; a block takes one pair."""

from typing import Any

import tilelang.language as T

from tileops_portable.activations import activate, slope
from tileops_portable.authoring import RowTile
from tileops_portable.language import QUICK_PROVER, assume_aligned, in_vectors, opaque, strided
from tileops_portable.rows.programs.tiling import alloc_rows


def gate_backward(dtype: str, weight_dtype: str, kind: str, vector: int) -> Any:
    pairs, experts, width = T.dynamic("pairs"), T.dynamic("experts"), in_vectors("vectors", vector)
    Grad, Weighted = strided("grad", (pairs, width), dtype), T.Tensor((pairs, width), dtype)
    Both, DBoth = strided("both", (pairs, 2, width), dtype), T.Tensor((pairs, 2, width), dtype)
    Places, Offsets = T.Tensor((pairs,), "int32"), T.Tensor((experts,), "int32")
    Weights, DWeights = T.Tensor((pairs,), weight_dtype), T.Tensor((pairs,), weight_dtype)
    tile = RowTile(128, 1, vector)
    chunk = tile.shape[1]

    @T.prim_func
    def program(
        grad: Grad,
        both: Both,
        places: Places,
        offsets: Offsets,
        weights: Weights,
        dboth: DBoth,
        weighted: Weighted,
        dweights: DWeights,
    ) -> None:
        T.annotate_pass_configs({**QUICK_PROVER, "tl.enable_fast_math": True})
        with T.Kernel(pairs, threads=tile.threads) as pair:
            if vector > 1:
                assume_aligned(grad, both)
            grads = alloc_rows(tile, dtype)
            gates = alloc_rows(tile, dtype)
            ups = alloc_rows(tile, dtype)
            terms = alloc_rows(tile, "float32")
            total = T.alloc_fragment((1,), "float32")
            place = opaque(places[pair])
            kept = place < offsets[experts - 1]
            # A skipped pair reads past the last row, which gives 0.
            source = opaque(T.if_then_else(kept, place, pairs))
            weight = T.if_then_else(kept, T.cast(weights[pair], "float32"), T.float32(0))
            T.clear(terms)
            for part in T.serial(T.ceildiv(width, chunk)):
                for i, j in T.Parallel(*tile.shape):
                    grads[i, j] = grad[source, part * chunk + j]
                    gates[i, j] = both[source, 0, part * chunk + j]
                    ups[i, j] = both[source, 1, part * chunk + j]
                for i, j in T.Parallel(*tile.shape):
                    incoming = T.cast(grads[i, j], "float32")
                    gate = T.cast(gates[i, j], "float32")
                    up = T.cast(ups[i, j], "float32")
                    opened = activate(gate, kind)
                    terms[i, j] += incoming * opened * up
                    gates[i, j] = weight * incoming * up * slope(gate, kind)
                    ups[i, j] = weight * incoming * opened
                    grads[i, j] = weight * opened * up
                for i, j in T.Parallel(*tile.shape):
                    weighted[place, part * chunk + j] = grads[i, j]
                for i, j in T.Parallel(*tile.shape):
                    dboth[place, 0, part * chunk + j] = gates[i, j]
                for i, j in T.Parallel(*tile.shape):
                    dboth[place, 1, part * chunk + j] = ups[i, j]
            T.reduce_sum(terms, total, dim=1)
            for i in T.Parallel(1):
                dweights[pair] = total[i]

    return program
