"""RMSNorm, in the plainest TileLang that reads each row once."""

from typing import Any

import tilelang.language as T


def rms_norm(width: int, dtype: str) -> Any:
    """`width` is a multiple of 128, so that the threads share a row evenly."""
    rows = T.dynamic("rows")
    X, Out = T.Tensor((rows, width), dtype), T.Tensor((rows, width), dtype)
    Weight = T.Tensor((width,), dtype)

    @T.prim_func
    def program(x: X, weight: Weight, out: Out, eps: T.float32) -> None:
        # One block of threads for each row.
        with T.Kernel(rows, threads=128) as row:
            values = T.alloc_fragment((width,), "float32")
            squares = T.alloc_fragment((width,), "float32")
            total = T.alloc_fragment((1,), "float32")

            T.copy(x[row, :], values)
            for j in T.Parallel(width):
                squares[j] = values[j] * values[j]
            T.reduce_sum(squares, total, dim=0)
            for j in T.Parallel(width):
                out[row, j] = values[j] * T.rsqrt(total[0] / width + eps) * weight[j]

    return program
