"""Dense, FP8, grouped and convolving matrix products."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    gemm="kernel:TiledGemm",
    gemm_fp8="fp8_kernel:GemmFP8",
    grouped_gemm="grouped_kernel:GroupedGemm",
    grouped_gemm_backward="grouped_kernel:GroupedGemmBackward",
    conv2d="convolution_kernel:TiledConv2d",
) | kernel_table("tileops_portable.fp8", quantize_fp8="quantize:QuantizeFP8")
