"""The operators as objects: options go to the constructor, and tensors to the call."""

from tileops.functional._attention import (
    AttentionOp,
    AttentionVarlenOp,
    MergeAttentionOp,
    WriteCacheOp,
)
from tileops.functional._elements import ActivationOp, AddOp, MulOp
from tileops.functional._experts import MoEOp, MoERouteOp
from tileops.functional._int4 import GemmInt4Op
from tileops.functional._latent import (
    IndexScoresOp,
    MLADecodeOp,
    PackMLACacheOp,
    SparseMLAOp,
    TopKIndicesOp,
)
from tileops.functional._linear_loss import LinearCrossEntropyOp
from tileops.functional._matmul import Conv2dOp, GemmFP8Op, GemmOp, GroupedGemmOp, QuantizeFP8Op
from tileops.functional._rows import (
    AddRMSNormOp,
    CrossEntropyOp,
    GatedActivationOp,
    GatedRMSNormOp,
    LayerNormOp,
    LogSoftmaxOp,
    ReduceOp,
    RMSNormOp,
    RopeOp,
    SoftmaxOp,
)
from tileops.functional._sample import SampleOp
from tileops.functional._sparse24 import GemmSparse24Op
from tileops.functional._subquadratic import (
    BlockSparseAttentionOp,
    CausalConv1dOp,
    GatedDeltaRuleOp,
    LinearAttentionOp,
)

__all__ = [
    "ActivationOp",
    "AddOp",
    "AddRMSNormOp",
    "AttentionOp",
    "AttentionVarlenOp",
    "BlockSparseAttentionOp",
    "CausalConv1dOp",
    "Conv2dOp",
    "CrossEntropyOp",
    "GatedActivationOp",
    "GatedDeltaRuleOp",
    "GatedRMSNormOp",
    "GemmFP8Op",
    "GemmInt4Op",
    "GemmOp",
    "GemmSparse24Op",
    "GroupedGemmOp",
    "IndexScoresOp",
    "LayerNormOp",
    "LinearAttentionOp",
    "LinearCrossEntropyOp",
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
    "SampleOp",
    "SoftmaxOp",
    "SparseMLAOp",
    "TopKIndicesOp",
    "WriteCacheOp",
]
