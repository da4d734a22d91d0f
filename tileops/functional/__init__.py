"""The operators as functions, for autograd, autocast, torch.compile, export and CUDA graphs."""

from tileops.functional._attention import attention, attention_varlen, merge_attention, write_cache_
from tileops.functional._elements import activation, add, mul
from tileops.functional._experts import moe, moe_route
from tileops.functional._int4 import gemm_int4
from tileops.functional._latent import (
    index_scores,
    mla_decode,
    pack_mla_cache,
    sparse_mla,
    topk_indices,
)
from tileops.functional._linear_loss import linear_cross_entropy
from tileops.functional._matmul import conv2d, gemm, gemm_fp8, grouped_gemm, quantize_fp8
from tileops.functional._rows import (
    add_rms_norm,
    cross_entropy,
    gated_activation,
    gated_rms_norm,
    layer_norm,
    log_softmax,
    reduce,
    rms_norm,
    rope,
    softmax,
)
from tileops.functional._sample import sample
from tileops.functional._sparse24 import gemm_sparse24
from tileops.functional._subquadratic import (
    block_sparse_attention,
    causal_conv1d,
    gated_delta_rule,
    linear_attention,
)

__all__ = [
    "activation",
    "add",
    "add_rms_norm",
    "attention",
    "attention_varlen",
    "block_sparse_attention",
    "causal_conv1d",
    "conv2d",
    "cross_entropy",
    "gated_activation",
    "gated_delta_rule",
    "gated_rms_norm",
    "gemm",
    "gemm_fp8",
    "gemm_int4",
    "gemm_sparse24",
    "grouped_gemm",
    "index_scores",
    "layer_norm",
    "linear_attention",
    "linear_cross_entropy",
    "log_softmax",
    "merge_attention",
    "mla_decode",
    "moe",
    "moe_route",
    "mul",
    "pack_mla_cache",
    "quantize_fp8",
    "reduce",
    "rms_norm",
    "rope",
    "sample",
    "softmax",
    "sparse_mla",
    "topk_indices",
    "write_cache_",
]
