"""Each op's kernel."""

from tileops.backend import Recipes
from tileops_ascend.attention import kernel as attention
from tileops_ascend.attention import merge
from tileops_ascend.attention.backward import AttentionBackward
from tileops_ascend.attention.write_cache import WriteCache
from tileops_ascend.experts import pairs, route
from tileops_ascend.int4 import kernel as int4
from tileops_ascend.latent import indexer
from tileops_ascend.matmul import kernel as matmul
from tileops_ascend.matmul import linear_loss, low_rank
from tileops_ascend.rows import along, cross_entropy, elements, norm, rope
from tileops_ascend.rows.sample import Sample

KERNELS: Recipes = {
    "gemm": [matmul.Gemm],
    "grouped_gemm": [matmul.GroupedGemm],
    "grouped_gemm_backward": [matmul.GroupedGemmBackward],
    "low_rank_gemm": [low_rank.LowRankGemm],
    "low_rank_gemm_backward": [low_rank.LowRankGemmBackward],
    "linear_cross_entropy": [linear_loss.LinearCrossEntropy],
    "linear_cross_entropy_backward": [linear_loss.LinearCrossEntropyBackward],
    "gemm_int4": [int4.GemmInt4],
    "dequantize_int4": [int4.DequantizeInt4],
    "moe_route": [route.MoeRoute],
    "moe_route_backward": [route.MoeRouteBackward],
    "moe_dispatch": [pairs.MoeDispatch],
    "moe_combine": [pairs.MoeCombine],
    "moe_gate_backward": [pairs.MoeGateBackward],
    "attention": [attention.Attention],
    "attention_varlen": [attention.PackedAttention],
    "attention_backward": [AttentionBackward],
    "attention_varlen_backward": [AttentionBackward],
    "merge_attention": [merge.MergeAttention],
    "merge_attention_backward": [merge.MergeAttentionBackward],
    "index_scores": [indexer.IndexScores],
    "topk_indices": [indexer.TopKIndices],
    "mla_decode": [attention.MLADecode],
    "sparse_mla": [attention.SparseMLA],
    "write_cache_": [WriteCache],
    "rope": [rope.Rope],
    "rope_qk": [rope.RopeQK],
    "rope_table_backward": [rope.RopeTableBackward],
    "sample": [Sample],
    "rms_norm": [norm.RMSNorm],
    "rms_norm_backward": [norm.RMSNormBackward],
    "add_rms_norm_backward": [norm.AddRMSNormBackward],
    "layer_norm": [norm.LayerNorm],
    "layer_norm_backward": [norm.LayerNormBackward],
    "softmax": [along.Softmax],
    "softmax_backward": [along.SoftmaxBackward],
    "log_softmax": [along.LogSoftmax],
    "log_softmax_backward": [along.LogSoftmaxBackward],
    "reduce": [along.Reduce],
    "reduce_backward": [along.ReduceBackward],
    "cross_entropy": [cross_entropy.CrossEntropy],
    "cross_entropy_backward": [cross_entropy.CrossEntropyBackward],
    "activation": [elements.Activation],
    "activation_backward": [elements.ActivationBackward],
    "gated_activation": [elements.GatedActivation],
    "gated_activation_backward": [elements.GatedActivationBackward],
    "add": [elements.Add],
    "mul": [elements.Mul],
    "mul_backward": [elements.MulBackward],
}
