"""Each op's kernels, in the order to try them."""

from tileops.backend import Recipes
from tileops_cuda.attention.backward import HopperAttentionBackward
from tileops_cuda.attention.forward import HopperAttention
from tileops_cuda.attention.mixed import HopperMixedAttention
from tileops_cuda.experts.moe import HopperMoe
from tileops_cuda.int4.hopper import HopperGemmInt4
from tileops_cuda.int4.mma import MmaGemmInt4
from tileops_cuda.int4.team import TeamGemmInt4
from tileops_cuda.latent.attention import HopperFewLatentHeads, HopperLatentAttention
from tileops_cuda.latent.backward import HopperSparseMLABackward
from tileops_cuda.latent.index_scores import HopperIndexScores
from tileops_cuda.matmul.fp8 import HopperGemmFP8
from tileops_cuda.matmul.gemm import (
    HopperConv2d,
    HopperGatedGemm,
    HopperGemm,
    HopperJoinedGemm,
    HopperLinearCrossEntropy,
    HopperLowRankGemm,
    HopperLowRankGemmBackward,
)
from tileops_cuda.matmul.grouped import HopperGroupedGemm, HopperGroupedGemmBackward
from tileops_cuda.matmul.streaming import StreamingGatedGemm, StreamingGemm, StreamingJoinedGemm
from tileops_cuda.sparse24.kernel import HopperGemmSparse24
from tileops_cuda.subquadratic.delta import HopperDeltaRule, HopperDeltaRuleBackward
from tileops_portable.attention.kernel import FlashDecode
from tileops_portable.int4.kernel import TiledGemmInt4
from tileops_portable.kernels import PORTABLE
from tileops_portable.subquadratic.recurrences import RecurrentStep

AMPERE: Recipes = {**PORTABLE, "gemm_int4": [MmaGemmInt4, TiledGemmInt4]}
"""Those that need no instruction newer than sm_80's."""

EVERY: Recipes = {
    **AMPERE,
    "gemm": [StreamingGemm, HopperGemm, *AMPERE["gemm"]],
    "joined_gemm": [StreamingJoinedGemm, HopperJoinedGemm, *AMPERE["joined_gemm"]],
    "gated_gemm": [StreamingGatedGemm, HopperGatedGemm, *AMPERE["gated_gemm"]],
    "low_rank_gemm": [HopperLowRankGemm, *AMPERE["low_rank_gemm"]],
    "low_rank_gemm_backward": [HopperLowRankGemmBackward, *AMPERE["low_rank_gemm_backward"]],
    "linear_cross_entropy": [HopperLinearCrossEntropy, *AMPERE["linear_cross_entropy"]],
    "gemm_fp8": [HopperGemmFP8, *AMPERE["gemm_fp8"]],
    "grouped_gemm": [HopperGroupedGemm, *AMPERE["grouped_gemm"]],
    "grouped_gemm_backward": [HopperGroupedGemmBackward, *AMPERE["grouped_gemm_backward"]],
    "conv2d": [HopperConv2d, *AMPERE["conv2d"]],
    "gemm_int4": [TeamGemmInt4, HopperGemmInt4, *AMPERE["gemm_int4"]],
    "gemm_sparse24": [HopperGemmSparse24, *AMPERE["gemm_sparse24"]],
    "moe": [HopperMoe, *AMPERE["moe"]],
    "attention": [FlashDecode, HopperAttention, HopperMixedAttention, *AMPERE["attention"][1:]],
    "attention_backward": [HopperAttentionBackward, *AMPERE["attention_backward"]],
    "attention_varlen": [HopperAttention, HopperMixedAttention, *AMPERE["attention_varlen"]],
    "attention_varlen_backward": [HopperAttentionBackward, *AMPERE["attention_varlen_backward"]],
    "mla_decode": [HopperFewLatentHeads, HopperLatentAttention, *AMPERE["mla_decode"]],
    "sparse_mla": [HopperFewLatentHeads, HopperLatentAttention, *AMPERE["sparse_mla"]],
    "sparse_mla_backward": [HopperSparseMLABackward, *AMPERE["sparse_mla_backward"]],
    "index_scores": [HopperIndexScores, *AMPERE["index_scores"]],
    "gated_delta_rule": [RecurrentStep, HopperDeltaRule, *AMPERE["gated_delta_rule"][1:]],
    "gated_delta_rule_backward": [HopperDeltaRuleBackward, *AMPERE["gated_delta_rule_backward"]],
}
