"""Attention whose cost grows more slowly than the square of the length."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    linear_attention="kernel:LinearAttentionStep kernel:LinearAttention",
    linear_attention_backward="kernel:LinearAttentionBackward",
    gated_delta_rule="kernel:GatedDeltaRuleStep kernel:GatedDeltaRule",
    block_sparse_attention="block_sparse:BlockSparseAttention",
)
