"""The operators as functions, for autograd, autocast, torch.compile, export and CUDA graphs."""

from tileops.functional._attention import attention, attention_varlen, merge_attention, write_cache_
from tileops.functional._matmul import gemm
from tileops.functional._rows import rms_norm, rope

__all__ = [
    "attention",
    "attention_varlen",
    "gemm",
    "merge_attention",
    "rms_norm",
    "rope",
    "write_cache_",
]
