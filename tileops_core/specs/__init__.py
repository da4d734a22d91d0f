"""Every operator, by name."""

from tileops_core.spec import Spec
from tileops_core.specs.attention.attention import Attention, AttentionBackward
from tileops_core.specs.attention.merge import MergeAttention, MergeAttentionBackward
from tileops_core.specs.attention.varlen import AttentionVarlen, AttentionVarlenBackward
from tileops_core.specs.attention.write_cache import WriteCache
from tileops_core.specs.matmul.gemm import Gemm
from tileops_core.specs.rows.activation_backward import ActivationBackward
from tileops_core.specs.rows.rms_norm import RMSNorm, RMSNormBackward
from tileops_core.specs.rows.rope import Rope, RopeTableBackward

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
        Rope(),
        RopeTableBackward(),
        RMSNorm(),
        RMSNormBackward(),
    )
}
