"""The operators as functions, for autograd, autocast, torch.compile, export and CUDA graphs."""

from tileops.functional._attention import attention, attention_varlen, merge_attention, write_cache_
from tileops.functional._latent import (
    index_scores,
    mla_decode,
    pack_mla_cache,
    sparse_mla,
    topk_indices,
)
from tileops.functional._matmul import gemm
from tileops.functional._rows import gated_activation, rms_norm, rope, softmax

__all__ = [
    "attention",
    "attention_varlen",
    "gated_activation",
    "gemm",
    "index_scores",
    "merge_attention",
    "mla_decode",
    "pack_mla_cache",
    "rms_norm",
    "rope",
    "softmax",
    "sparse_mla",
    "topk_indices",
    "write_cache_",
]
