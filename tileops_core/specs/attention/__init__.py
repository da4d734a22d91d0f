"""Attention."""

from tileops_core.spec import Spec
from tileops_core.specs.attention.attention import Attention, AttentionBackward
from tileops_core.specs.attention.merge import MergeAttention, MergeAttentionBackward
from tileops_core.specs.attention.varlen import AttentionVarlen, AttentionVarlenBackward
from tileops_core.specs.attention.write_cache import WriteCache

SPECS: tuple[Spec, ...] = (
    Attention(),
    AttentionBackward(),
    AttentionVarlen(),
    AttentionVarlenBackward(),
    MergeAttention(),
    MergeAttentionBackward(),
    WriteCache(),
)
