"""Attention whose cost grows more slowly than the square of the length."""

from tileops_core.spec import Spec
from tileops_core.specs.subquadratic.block_sparse import BlockSparseAttention
from tileops_core.specs.subquadratic.causal_conv import CausalConv1d, CausalConv1dBackward
from tileops_core.specs.subquadratic.linear import (
    GatedDeltaRule,
    GatedDeltaRuleBackward,
    LinearAttention,
    LinearAttentionBackward,
)

SPECS: tuple[Spec, ...] = (
    LinearAttention(),
    LinearAttentionBackward(),
    GatedDeltaRule(),
    GatedDeltaRuleBackward(),
    CausalConv1d(),
    CausalConv1dBackward(),
    BlockSparseAttention(),
)
