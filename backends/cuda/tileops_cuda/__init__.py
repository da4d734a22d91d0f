"""TileOPs for NVIDIA GPUs from Ampere on."""

from tileops.backend import Backend, hookimpl
from tileops_cuda.probe import describe_devices, missing_requirement
from tileops_portable import KernelTable, kernel_paths, kernel_table

__version__ = "0.1.0+tl"

AMPERE_OPS = kernel_table("tileops_cuda", gemm_int4="int4.kernel:MmaGemmInt4")
"""Kernels that need NVIDIA's instructions, but none newer than sm_80's."""
HOPPER_OPS = kernel_table(
    "tileops_cuda.hopper",
    gemm="gemm_kernel:HopperGemm",
    gemm_fp8="grouped_kernel:HopperGemmFP8",
    gemm_sparse24="sparse24_kernel:HopperGemmSparse24",
    grouped_gemm="grouped_kernel:HopperGroupedGemm",
    grouped_gemm_backward="grouped_kernel:HopperGroupedGemmBackward",
    moe="grouped_kernel:HopperMoe",
    conv2d="convolution_kernel:HopperConv2d",
    attention="attention_kernel:HopperAttention",
    attention_backward="attention_backward_kernel:HopperAttentionBackward",
    attention_varlen="attention_kernel:PackedHopperAttention",
    attention_varlen_backward="attention_backward_kernel:PackedHopperAttentionBackward",
    mla_decode="latent_kernel:HopperMLADecode",
    sparse_mla="latent_kernel:HopperSparseMLA",
    index_scores="index_scores:HopperIndexScores",
) | kernel_table("tileops_cuda", gemm_int4="int4.hopper:HopperGemmInt4")
_KERNELS = "tileops_cuda.kernels"


def _with_own(table: KernelTable, bound: str, own: KernelTable) -> KernelTable:
    """This plugin's kernels go before an op's last, general one, and after the others."""
    added = kernel_paths(f"{_KERNELS}:{bound}", own)
    return {op: [*paths[:-1], *added.get(op, ()), paths[-1]] for op, paths in table.items()}


@hookimpl
def tileops_backends() -> list[Backend]:
    ampere = _with_own(kernel_paths(f"{_KERNELS}:ampere"), "ampere", AMPERE_OPS)
    every = _with_own(kernel_paths(f"{_KERNELS}:portable"), "hopper", HOPPER_OPS)
    every = _with_own(every, "portable", AMPERE_OPS)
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
        for name, kernels in (("cuda", every), ("cuda-sm80", ampere))
    ]
