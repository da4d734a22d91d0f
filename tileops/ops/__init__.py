"""The operators as objects: options go to the constructor, and tensors to the call."""

from tileops.ops._attention import AttentionOp, AttentionVarlenOp, MergeAttentionOp, WriteCacheOp
from tileops.ops._latent import (
    IndexScoresOp,
    MLADecodeOp,
    PackMLACacheOp,
    SparseMLAOp,
    TopKIndicesOp,
)
from tileops.ops._matmul import GemmOp
from tileops.ops._rows import GatedActivationOp, RMSNormOp, RopeOp, SoftmaxOp

__all__ = [
    "AttentionOp",
    "AttentionVarlenOp",
    "GatedActivationOp",
    "GemmOp",
    "IndexScoresOp",
    "MLADecodeOp",
    "MergeAttentionOp",
    "PackMLACacheOp",
    "RMSNormOp",
    "RopeOp",
    "SoftmaxOp",
    "SparseMLAOp",
    "TopKIndicesOp",
    "WriteCacheOp",
]
