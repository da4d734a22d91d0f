"""A gradient taken back through an activation: one pass over flat tensors."""

import math
from typing import Any

import tilelang.language as T

from tileops.backend import Call, Config, Launcher
from tileops_portable.activations import slope
from tileops_portable.language import Buffer, Expr
from tileops_portable.operands import adapted, reader
from tileops_portable.rows.tiling import RowKernel
from tileops_portable.target import dtype_name

_THREADS = 256
_BLOCK = 8 * _THREADS


def activation_backward(dtype: str, x_dtype: str, kind: str) -> Any:
    size = T.dynamic("size", "int64")
    Grad, X, Out = T.Tensor((size,), dtype), T.Tensor((size,), x_dtype), T.Tensor((size,), dtype)

    @T.macro
    def run(grad: Buffer, x: Buffer, out: Buffer, first: Expr) -> None:
        for i in T.Parallel(_BLOCK):
            steepness = slope(T.cast(x[first + i], "float32"), kind)
            out[first + i] = T.cast(grad[first + i], "float32") * steepness

    @T.prim_func
    def program(grad: Grad, x: X, out: Out) -> None:
        with T.Kernel(T.cast(T.ceildiv(size, _BLOCK), "int32"), threads=_THREADS) as block:
            first = T.cast(block, "int64") * _BLOCK
            # The same work twice: where the block is known to be whole, it needs no bounds checks.
            if first + _BLOCK <= size:
                run(grad, x, out, first)
            else:
                run(grad, x, out, first)

    return program


class ActivationBackward(RowKernel):
    name = "elementwise_activation_backward"
    arguments = ("grad", "x", "kind")

    def launcher(self, call: Call, config: Config) -> Launcher:
        grad, x = call.tensors["grad"], call.tensors["x"]
        program = self.target_of(call.device).load(
            activation_backward,
            dtype=dtype_name(grad.dtype),
            x_dtype=dtype_name(x.dtype),
            kind=call.options["kind"],
        )
        flat = (math.prod(x.shape),)
        return adapted(program, [reader(meta, flat) for meta in (grad, x, call.outputs["out"])])
