"""Products with 2:4 sparse weights."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    gemm_sparse24="kernel:TiledGemmSparse24",
)
