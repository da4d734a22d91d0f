"""The operators as objects: options go to the constructor, and tensors to the call."""

from tileops.ops._attention import AttentionOp, AttentionVarlenOp, MergeAttentionOp, WriteCacheOp
from tileops.ops._elements import ActivationOp, AddOp, MulOp
from tileops.ops._experts import MoEOp, MoERouteOp
from tileops.ops._int4 import GemmInt4Op
from tileops.ops._latent import (
    IndexScoresOp,
    MLADecodeOp,
    PackMLACacheOp,
    SparseMLAOp,
    TopKIndicesOp,
)
from tileops.ops._matmul import Conv2dOp, GemmFP8Op, GemmOp, GroupedGemmOp, QuantizeFP8Op
from tileops.ops._rows import (
    AddRMSNormOp,
    CrossEntropyOp,
    GatedActivationOp,
    LayerNormOp,
    LogSoftmaxOp,
    ReduceOp,
    RMSNormOp,
    RopeOp,
    SoftmaxOp,
)
from tileops.ops._sparse24 import GemmSparse24Op
from tileops.ops._subquadratic import BlockSparseAttentionOp, GatedDeltaRuleOp, LinearAttentionOp

__all__ = [
    "ActivationOp",
    "AddOp",
    "AddRMSNormOp",
    "AttentionOp",
    "AttentionVarlenOp",
    "BlockSparseAttentionOp",
    "Conv2dOp",
    "CrossEntropyOp",
    "GatedActivationOp",
    "GatedDeltaRuleOp",
    "GemmFP8Op",
    "GemmInt4Op",
    "GemmOp",
    "GemmSparse24Op",
    "GroupedGemmOp",
    "IndexScoresOp",
    "LayerNormOp",
    "LinearAttentionOp",
    "LogSoftmaxOp",
    "MLADecodeOp",
    "MergeAttentionOp",
    "MoEOp",
    "MoERouteOp",
    "MulOp",
    "PackMLACacheOp",
    "QuantizeFP8Op",
    "RMSNormOp",
    "ReduceOp",
    "RopeOp",
    "SoftmaxOp",
    "SparseMLAOp",
    "TopKIndicesOp",
    "WriteCacheOp",
]
