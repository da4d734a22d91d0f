"""`out = a @ b.T`, in the plainest TileLang that uses the tensor cores."""

from typing import Any

import tilelang.language as T


def gemm(k: int, dtype: str, block_m: int = 64, block_n: int = 64, block_k: int = 32) -> Any:
    m, n = T.dynamic("m"), T.dynamic("n")
    A, B, Out = T.Tensor((m, k), dtype), T.Tensor((n, k), dtype), T.Tensor((m, n), dtype)

    @T.prim_func
    def program(a: A, b: B, out: Out) -> None:
        # One block of threads for each tile of the output.
        with T.Kernel(T.ceildiv(m, block_m), T.ceildiv(n, block_n), threads=128) as (down, across):
            a_shared = T.alloc_shared((block_m, block_k), dtype)
            b_shared = T.alloc_shared((block_n, block_k), dtype)
            product = T.alloc_fragment((block_m, block_n), "float32")

            T.clear(product)
            for step in T.Pipelined(T.ceildiv(k, block_k), num_stages=2):
                T.copy(a[down * block_m, step * block_k], a_shared)
                T.copy(b[across * block_n, step * block_k], b_shared)
                T.gemm(a_shared, b_shared, product, transpose_B=True)
            T.copy(product, out[down * block_m, across * block_n])

    return program
