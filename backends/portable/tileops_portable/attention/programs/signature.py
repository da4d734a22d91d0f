"""The types of an attention program's tensors."""

import tilelang.language as T

from tileops_portable.attention.variant import ALIGN, AttentionVariant
from tileops_portable.language import Buffer, in_vectors, optional, strided


def head_tensors(
    variant: AttentionVariant, dim: int | None, v_dim: int | None
) -> tuple[Buffer, ...]:
    """The types of `q`, `k`, `v`, `out` and `lse`. A head size of None is a run-time value."""
    dims = (
        dim or in_vectors("dim", ALIGN * (2 if variant.fp8 else 1)),
        v_dim or in_vectors("v_dim", ALIGN),
    )
    q = strided("q", (None, None, None, dims[0]), variant.dtype_of("q"))
    batch, queries, heads, _ = q.shape
    k = strided("k", (None, None, None, dims[0]), variant.dtype_of("k"))
    return (
        q,
        k,
        strided("v", (*k.shape[:3], dims[1]), variant.dtype_of("v")),
        strided("out", (batch, queries, heads, dims[1]), variant.dtype),
        strided("lse", (batch, heads, queries), "float32"),
    )


def side_tensors(variant: AttentionVariant) -> tuple[Buffer, ...]:
    """The types of `sinks`, `q_bounds`, `k_bounds`, `kv_len` and `block_table`."""
    names = ("sinks", "q_bounds", "k_bounds", "kv_len")
    table = optional(1, None)
    if variant.block_table is not None:
        table = strided("block_table", (None, None), variant.block_table)
    return *(optional(T.dynamic(f"{n}_size"), getattr(variant, n)) for n in names), table


def like(name: str, tensor: Buffer) -> Buffer:
    """The type of a tensor's gradient, which has strides of its own."""
    return strided(name, tensor.shape, tensor.dtype)
