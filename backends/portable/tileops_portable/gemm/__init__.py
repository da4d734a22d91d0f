"""Dense, FP8, grouped and convolving matrix products."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    gemm="kernel:TiledGemm",
)
