"""TileOPs for NVIDIA GPUs from Ampere on."""

from tileops.backend import Backend, hookimpl
from tileops_cuda.probe import describe_devices, missing_requirement
from tileops_portable import kernel_paths, kernel_table

__version__ = "0.1.0+tl"

HOPPER_OPS = kernel_table(
    "tileops_cuda.hopper",
    gemm="gemm_kernel:HopperGemm",
    gemm_fp8="grouped_kernel:HopperGemmFP8",
    gemm_sparse24="sparse24_kernel:HopperGemmSparse24",
    grouped_gemm="grouped_kernel:HopperGroupedGemm",
    moe="grouped_kernel:HopperMoe",
    conv2d="convolution_kernel:HopperConv2d",
    attention="attention_kernel:HopperAttention",
    attention_backward="attention_kernel:HopperAttentionBackward",
    attention_varlen="attention_kernel:PackedHopperAttention",
    attention_varlen_backward="attention_kernel:PackedHopperAttentionBackward",
    mla_decode="latent_kernel:HopperMLADecode",
    sparse_mla="latent_kernel:HopperSparseMLA",
    index_scores="index_scores:HopperIndexScores",
)


@hookimpl
def tileops_backends() -> list[Backend]:
    ampere = kernel_paths("tileops_cuda.kernels:ampere")
    portable = kernel_paths("tileops_cuda.kernels:portable")
    # A Hopper kernel goes before the op's last, general one, and after any for special shapes.
    hopper = {
        op: [*portable[op][:-1], *paths, portable[op][-1]]
        for op, paths in kernel_paths("tileops_cuda.kernels:hopper", HOPPER_OPS).items()
    }
    return [
        Backend(
            name=name,
            interface_version=1,
            device_type="cuda",
            kernels=kernels,
            probe=missing_requirement,
            devices=describe_devices,
            auto=name == "cuda",
        )
        for name, kernels in (("cuda", portable | hopper), ("cuda-sm80", ampere))
    ]
