"""Products with INT4 weights."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    gemm_int4="kernel:TiledGemmInt4",
    dequantize_int4="kernel:DequantizeInt4",
)
