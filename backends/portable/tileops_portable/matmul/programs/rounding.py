"""Scale float32 tensors and round them, in one pass. Memory is the bound."""

from typing import Any

import tilelang.language as T

from tileops_portable import overlap
from tileops_portable.language import Buffer, Expr, in_vectors, optional, quotient
from tileops_portable.matmul.linear_loss import ROUNDING_THREADS


@T.macro
def _round_matrix(source: Buffer, to: Buffer, first: Expr, vector: int) -> None:
    rows = T.alloc_fragment((ROUNDING_THREADS * vector,), "int32")
    for i in T.Parallel(rows.shape[0]):
        rows[i] = quotient(first + i, source.shape[1])
        column = first + i - rows[i] * source.shape[1]
        to[rows[i], column] = source[rows[i], column]


def round_adapter(dtype: str, overlaps: bool) -> Any:
    rank, depth, width, vector = T.dynamic("rank"), T.dynamic("depth"), T.dynamic("width"), 4
    Down, Up = T.Tensor((rank, depth), "float32"), T.Tensor((width, rank), "float32")
    DownOut, UpOut = T.Tensor((rank, depth), dtype), T.Tensor((width, rank), dtype)

    @T.prim_func
    def program(down: Down, up: Up, down_out: DownOut, up_out: UpOut) -> None:
        blocks = T.ceildiv(rank * T.max(depth, width), ROUNDING_THREADS * vector)
        with T.Kernel(blocks, threads=ROUNDING_THREADS) as block:
            overlap.pass_through(overlaps)
            _round_matrix(down, down_out, block * ROUNDING_THREADS * vector, vector)
            _round_matrix(up, up_out, block * ROUNDING_THREADS * vector, vector)

    return program


def round_pull(dtype: str, mean: bool, vector: int) -> Any:
    size = in_vectors("vectors", vector, "int64")
    Pull, Out = T.Tensor((size,), "float32"), T.Tensor((size,), dtype)
    Grad, Counted = T.Tensor((1,), "float32"), optional(1, "int32" if mean else None)

    @T.prim_func
    def program(
        grad: Grad, pull: Pull, counted: Counted, out: Out, scale: T.float32, blocks: T.int32
    ) -> None:
        with T.Kernel(blocks, threads=ROUNDING_THREADS) as block:
            rows = T.cast(T.max(counted[0], 1), "float32") if mean else 1.0
            factor = grad[0] * scale / rows
            first = T.cast(block, "int64") * (ROUNDING_THREADS * vector)
            for i in T.Parallel(ROUNDING_THREADS * vector):
                out[first + i] = pull[first + i] * factor

    return program
