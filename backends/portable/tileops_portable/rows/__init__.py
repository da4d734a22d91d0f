"""Ops on rows and on elements."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    activation_backward="activation_backward:ActivationBackward",
    merge_attention="merge_attention:MergeAttention",
    merge_attention_backward="merge_attention:MergeAttentionBackward",
    write_cache_="write_cache:WriteCache",
    rope="rope:Rope",
    rope_table_backward="rope:RopeTableBackward",
    rms_norm="norm:RMSNorm",
    rms_norm_backward="norm_backward:RMSNormBackward",
    add_rms_norm="norm:AddRMSNorm",
    add_rms_norm_backward="norm_backward:AddRMSNormBackward",
    layer_norm="norm:LayerNorm",
    layer_norm_backward="norm_backward:LayerNormBackward",
    softmax="softmax:Softmax",
    softmax_backward="softmax:SoftmaxBackward",
    log_softmax="softmax:LogSoftmax",
    log_softmax_backward="softmax:LogSoftmaxBackward",
    cross_entropy="cross_entropy:CrossEntropy",
    cross_entropy_backward="cross_entropy:CrossEntropyBackward",
    reduce="reduce:Reduce",
    reduce_backward="reduce:ReduceBackward",
    activation="elements:Activation",
    add="elements:Add",
    mul="elements:Mul",
    mul_backward="elements:MulBackward",
    gated_activation="gated_activation:GatedActivation",
    gated_activation_backward="gated_activation:GatedActivationBackward",
)
