"""The operators as functions, for autograd, autocast, torch.compile, export and CUDA graphs."""

from tileops.functional._attention import attention
from tileops.functional._matmul import gemm
from tileops.functional._rows import rms_norm

__all__ = ["attention", "gemm", "rms_norm"]
