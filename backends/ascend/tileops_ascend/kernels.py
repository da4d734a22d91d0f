"""Each op's kernel."""

from tileops.backend import Recipes
from tileops_ascend.attention import kernel as attention
from tileops_ascend.attention.write_cache import WriteCache
from tileops_ascend.matmul.kernel import Gemm
from tileops_ascend.rows import along, cross_entropy, elements, norm
from tileops_ascend.rows.rope import Rope

KERNELS: Recipes = {
    "gemm": [Gemm],
    "attention": [attention.Attention],
    "attention_varlen": [attention.PackedAttention],
    "mla_decode": [attention.MLADecode],
    "sparse_mla": [attention.SparseMLA],
    "write_cache_": [WriteCache],
    "rope": [Rope],
    "rms_norm": [norm.RMSNorm],
    "rms_norm_backward": [norm.RMSNormBackward],
    "add_rms_norm_backward": [norm.AddRMSNormBackward],
    "layer_norm": [norm.LayerNorm],
    "layer_norm_backward": [norm.LayerNormBackward],
    "softmax": [along.Softmax],
    "softmax_backward": [along.SoftmaxBackward],
    "log_softmax": [along.LogSoftmax],
    "log_softmax_backward": [along.LogSoftmaxBackward],
    "reduce": [along.Reduce],
    "reduce_backward": [along.ReduceBackward],
    "cross_entropy": [cross_entropy.CrossEntropy],
    "cross_entropy_backward": [cross_entropy.CrossEntropyBackward],
    "activation": [elements.Activation],
    "activation_backward": [elements.ActivationBackward],
    "gated_activation": [elements.GatedActivation],
    "gated_activation_backward": [elements.GatedActivationBackward],
    "add": [elements.Add],
    "mul": [elements.Mul],
    "mul_backward": [elements.MulBackward],
}
