"""Every operator, by name."""

from tileops_core.spec import Spec
from tileops_core.specs.attention.attention import Attention, AttentionBackward
from tileops_core.specs.attention.merge import MergeAttention, MergeAttentionBackward
from tileops_core.specs.attention.varlen import AttentionVarlen, AttentionVarlenBackward
from tileops_core.specs.attention.write_cache import WriteCache
from tileops_core.specs.latent.index_scores import IndexScores
from tileops_core.specs.latent.mla_decode import MLADecode
from tileops_core.specs.latent.pack_mla_cache import PackMLACache
from tileops_core.specs.latent.sparse_mla import SparseMLA, SparseMLABackward
from tileops_core.specs.latent.topk_indices import TopKIndices
from tileops_core.specs.matmul.gemm import Gemm
from tileops_core.specs.rows.activation_backward import ActivationBackward
from tileops_core.specs.rows.gated_activation import GatedActivation, GatedActivationBackward
from tileops_core.specs.rows.rms_norm import RMSNorm, RMSNormBackward
from tileops_core.specs.rows.rope import Rope, RopeTableBackward
from tileops_core.specs.rows.softmax import Softmax, SoftmaxBackward

SPECS: dict[str, Spec] = {
    spec.name: spec
    for spec in (
        Gemm(),
        ActivationBackward(),
        Attention(),
        AttentionBackward(),
        AttentionVarlen(),
        AttentionVarlenBackward(),
        MergeAttention(),
        MergeAttentionBackward(),
        WriteCache(),
        MLADecode(),
        IndexScores(),
        TopKIndices(),
        SparseMLA(),
        SparseMLABackward(),
        PackMLACache(),
        Rope(),
        RopeTableBackward(),
        RMSNorm(),
        RMSNormBackward(),
        Softmax(),
        SoftmaxBackward(),
        GatedActivation(),
        GatedActivationBackward(),
    )
}
