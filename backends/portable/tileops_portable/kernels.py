"""The portable kernel of each op, for a backend to bind to its own target."""

from tileops_portable.attention.kernel import FlashAttention
from tileops_portable.gemm.kernel import TiledGemm
from tileops_portable.rows.activation_backward import ActivationBackward
from tileops_portable.rows.rms_norm import RMSNorm
from tileops_portable.rows.rms_norm_backward import RMSNormBackward
from tileops_portable.target import TileKernel

KERNELS: dict[str, type[TileKernel]] = {
    "gemm": TiledGemm,
    "activation_backward": ActivationBackward,
    "attention": FlashAttention,
    "rms_norm": RMSNorm,
    "rms_norm_backward": RMSNormBackward,
}
