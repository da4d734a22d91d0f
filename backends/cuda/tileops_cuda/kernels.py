"""This plugin's kernels, by op name, bound to the device's target."""

from types import SimpleNamespace

from tileops_cuda.hopper.attention_kernel import HopperAttention
from tileops_cuda.hopper.gemm_kernel import HopperGemm
from tileops_cuda.target import target_of
from tileops_portable.kernels import KERNELS

ampere = SimpleNamespace(**{op: kernel(target_of) for op, kernel in KERNELS.items()})
hopper = SimpleNamespace(gemm=HopperGemm(target_of), attention=HopperAttention(target_of))
