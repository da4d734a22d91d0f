"""A gradient taken back through an activation: one pass over flat tensors."""

from typing import Any

import tilelang.language as T

from tileops_portable.language import in_vectors
from tileops_portable.rows.elements import VECTOR
from tileops_portable.rows.programs.quick_activations import slope

_THREADS = 256
_BLOCK = VECTOR * _THREADS


def activation_backward(dtype: str, x_dtype: str, kind: str, vector: int) -> Any:
    size = in_vectors("size", vector, "int64")
    Grad, X, Out = T.Tensor((size,), dtype), T.Tensor((size,), x_dtype), T.Tensor((size,), dtype)

    @T.prim_func
    def program(grad: Grad, x: X, out: Out) -> None:
        T.annotate_pass_configs({"tl.enable_fast_math": True})  # Exact division would be the bound.
        with T.Kernel(T.cast(T.ceildiv(size, _BLOCK), "int32"), threads=_THREADS) as block:
            grads = T.alloc_fragment((_BLOCK,), dtype)
            values = T.alloc_fragment((_BLOCK,), x_dtype)
            first = T.cast(block, "int64") * _BLOCK
            T.copy(grad[first], grads)
            T.copy(x[first], values)
            for i in T.Parallel(_BLOCK):
                grads[i] = T.cast(grads[i], "float32") * slope(T.cast(values[i], "float32"), kind)
            T.copy(grads, out[first])

    return program
