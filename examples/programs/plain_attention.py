"""Causal self-attention, in the plainest TileLang that never stores a score."""

import math
from typing import Any

import tilelang.language as T

# Each warp takes whole rows of a product, so that a row's softmax needs no other warp.
BY_ROWS = T.GemmWarpPolicy.FullRow


def attention(dim: int, dtype: str, block: int = 64) -> Any:
    heads, length = T.dynamic("heads"), T.dynamic("length")
    Q, K, V, Out = (T.Tensor((heads, length, dim), dtype) for _ in range(4))
    scale = math.log2(math.e) / math.sqrt(dim)  # A GPU's quick exponential is in base 2.

    @T.prim_func
    def program(q: Q, k: K, v: V, out: Out) -> None:
        # One block of threads for each tile of one head's queries.
        with T.Kernel(T.ceildiv(length, block), heads, threads=128) as (tile, head):
            q_shared = T.alloc_shared((block, dim), dtype)
            k_shared = T.alloc_shared((block, dim), dtype)
            v_shared = T.alloc_shared((block, dim), dtype)
            scores = T.alloc_fragment((block, block), "float32")
            weights = T.alloc_fragment((block, block), dtype)
            output = T.alloc_fragment((block, dim), "float32")
            peak = T.alloc_fragment((block,), "float32")
            total = T.alloc_fragment((block,), "float32")
            found = T.alloc_fragment((block,), "float32")
            shrink = T.alloc_fragment((block,), "float32")

            T.copy(q[head, tile * block : (tile + 1) * block, :], q_shared)
            T.fill(peak, -T.infinity("float32"))
            T.clear(total)
            T.clear(output)
            for step in T.serial(tile + 1):  # Later keys are hidden from all of these queries.
                T.copy(k[head, step * block : (step + 1) * block, :], k_shared)
                T.copy(v[head, step * block : (step + 1) * block, :], v_shared)
                T.clear(scores)
                T.gemm(q_shared, k_shared, scores, transpose_B=True, policy=BY_ROWS)
                for i, j in T.Parallel(block, block):
                    seen = step * block + j <= tile * block + i
                    scores[i, j] = T.if_then_else(
                        seen, scores[i, j] * scale, -T.infinity("float32")
                    )

                # The online softmax: when a row's peak rises, all that it has added up shrinks.
                T.reduce_max(scores, found, dim=1)
                for i in T.Parallel(block):
                    shrink[i] = T.exp2(peak[i] - T.max(peak[i], found[i]))
                    peak[i] = T.max(peak[i], found[i])
                for i, j in T.Parallel(block, block):
                    scores[i, j] = T.exp2(scores[i, j] - peak[i])
                T.reduce_sum(scores, found, dim=1)
                for i in T.Parallel(block):
                    total[i] = total[i] * shrink[i] + found[i]
                for i, d in T.Parallel(block, dim):
                    output[i, d] *= shrink[i]

                T.copy(scores, weights)
                T.gemm(weights, v_shared, output, policy=BY_ROWS)
            for i, d in T.Parallel(block, dim):
                out[head, tile * block + i, d] = output[i, d] / total[i]

    return program
