"""Each op's kernel."""

from tileops.backend import Recipes
from tileops_ascend.attention import kernel as attention
from tileops_ascend.attention.write_cache import WriteCache
from tileops_ascend.matmul.kernel import Gemm
from tileops_ascend.rows import kernel as rows

KERNELS: Recipes = {
    "gemm": [Gemm],
    "attention": [attention.Attention],
    "attention_varlen": [attention.PackedAttention],
    "mla_decode": [attention.MLADecode],
    "sparse_mla": [attention.SparseMLA],
    "write_cache_": [WriteCache],
    "rms_norm": [rows.RMSNorm],
    "softmax": [rows.Softmax],
    "rope": [rows.Rope],
    "gated_activation": [rows.GatedActivation],
}
