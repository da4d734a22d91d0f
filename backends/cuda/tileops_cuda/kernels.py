"""This plugin's kernels, bound to the device's target."""

from tileops_cuda.hopper.attention_kernel import HopperAttention, HopperAttentionBackward
from tileops_cuda.hopper.gemm_kernel import HopperGemm
from tileops_cuda.target import ampere_target_of, target_of
from tileops_portable.attention.problem import packed
from tileops_portable.kernels import bind
from tileops_portable.target import TileKernel

HOPPER_KERNELS: dict[str, type[TileKernel]] = {
    "gemm": HopperGemm,
    "attention": HopperAttention,
    "attention_backward": HopperAttentionBackward,
    "attention_varlen": packed(HopperAttention),
    "attention_varlen_backward": packed(HopperAttentionBackward),
}

ampere = bind(ampere_target_of)
portable = bind(target_of)
hopper = bind(target_of, HOPPER_KERNELS)
