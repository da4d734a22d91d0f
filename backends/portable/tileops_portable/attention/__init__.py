"""Attention."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    attention="kernel:FlashDecode kernel:FlashAttention",
    attention_backward="kernel:FlashAttentionBackward",
    attention_varlen="kernel:PackedFlashAttention",
    attention_varlen_backward="kernel:PackedFlashAttentionBackward",
)
