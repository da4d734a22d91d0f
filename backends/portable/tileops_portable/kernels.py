"""The portable kernels of each op, in the order to try them."""

from tileops.backend import Recipes
from tileops_portable.attention import kernel as attention
from tileops_portable.attention import merge, write_cache
from tileops_portable.experts import moe, pairs, route
from tileops_portable.int4 import kernel as int4
from tileops_portable.latent import attention as latent
from tileops_portable.latent import backward, index_scores, topk
from tileops_portable.matmul import (
    convolution,
    gemm,
    grouped,
    linear_loss,
    low_rank,
    projections,
    quantize,
)
from tileops_portable.rows import cross_entropy, elements, norm, reduce, rope, sample, softmax
from tileops_portable.sparse24 import kernel as sparse24
from tileops_portable.subquadratic import block_sparse, recurrences

PORTABLE: Recipes = {
    "gemm": [gemm.TiledGemm],
    "joined_gemm": [projections.JoinedGemm],
    "gated_gemm": [projections.GatedGemm],
    "low_rank_gemm": [low_rank.LowRankGemm],
    "low_rank_gemm_backward": [low_rank.LowRankGemmBackward],
    "linear_cross_entropy": [linear_loss.LinearCrossEntropy],
    "linear_cross_entropy_backward": [linear_loss.LinearCrossEntropyBackward],
    "gemm_fp8": [grouped.GemmFP8],
    "grouped_gemm": [grouped.GroupedGemm],
    "grouped_gemm_backward": [grouped.GroupedGemmBackward],
    "conv2d": [convolution.TiledConv2d],
    "quantize_fp8": [quantize.QuantizeFP8],
    "gemm_int4": [int4.TiledGemmInt4],
    "dequantize_int4": [int4.DequantizeInt4],
    "gemm_sparse24": [sparse24.TiledGemmSparse24],
    "moe_route": [route.MoeRoute],
    "moe_route_backward": [route.MoeRouteBackward],
    "moe": [moe.Moe],
    "moe_dispatch": [pairs.MoeDispatch],
    "moe_combine": [pairs.MoeCombine],
    "moe_gate_backward": [pairs.MoeGateBackward],
    "attention": [attention.FlashDecode, attention.FlashAttention, attention.MixedAttention],
    "attention_backward": [attention.FlashAttentionBackward],
    "attention_varlen": [attention.FlashAttention, attention.MixedAttention],
    "attention_varlen_backward": [attention.FlashAttentionBackward],
    "merge_attention": [merge.MergeAttention],
    "merge_attention_backward": [merge.MergeAttentionBackward],
    "write_cache_": [write_cache.WriteCache],
    "mla_decode": [latent.LatentAttention],
    "sparse_mla": [latent.LatentAttention],
    "sparse_mla_backward": [backward.SparseMLABackward],
    "pack_mla_cache": [latent.PackMLACache],
    "index_scores": [index_scores.IndexScores],
    "topk_indices": [topk.TopKIndices],
    "linear_attention": [recurrences.RecurrentStep, recurrences.ChunkedScan],
    "linear_attention_backward": [recurrences.ChunkedScanBackward],
    "gated_delta_rule": [recurrences.RecurrentStep, recurrences.ChunkedScan],
    "block_sparse_attention": [block_sparse.BlockSparseAttention],
    "rope": [rope.Rope],
    "rope_table_backward": [rope.RopeTableBackward],
    "rope_qk": [rope.RopeQK],
    "write_rotated_": [rope.WriteRotated],
    "rms_norm": [norm.RMSNorm],
    "rms_norm_backward": [norm.RMSNormBackward],
    "add_rms_norm": [norm.AddRMSNorm],
    "add_rms_norm_backward": [norm.AddRMSNormBackward],
    "layer_norm": [norm.LayerNorm],
    "layer_norm_backward": [norm.LayerNormBackward],
    "softmax": [softmax.Softmax],
    "softmax_backward": [softmax.SoftmaxBackward],
    "log_softmax": [softmax.LogSoftmax],
    "log_softmax_backward": [softmax.LogSoftmaxBackward],
    "sample": [sample.Sample],
    "cross_entropy": [cross_entropy.CrossEntropy],
    "cross_entropy_backward": [cross_entropy.CrossEntropyBackward],
    "reduce": [reduce.Reduce],
    "reduce_backward": [reduce.ReduceBackward],
    "activation": [elements.Activation],
    "activation_backward": [elements.ActivationBackward],
    "add": [elements.Add],
    "mul": [elements.Mul],
    "mul_backward": [elements.MulBackward],
    "gated_activation": [elements.GatedActivation],
    "gated_activation_backward": [elements.GatedActivationBackward],
    "gated_activation_rebuild": [elements.GatedActivationRebuild],
}
