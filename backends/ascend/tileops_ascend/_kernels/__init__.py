"""The host's side of each program: which calls it takes, and the arguments that it needs."""

CLASSES = {
    "gemm": "gemm:Gemm",
    "attention": "attention:Attention",
    "attention_varlen": "attention:PackedAttention",
    "mla_decode": "attention:MLADecode",
    "sparse_mla": "attention:SparseMLA",
    "write_cache_": "write_cache:WriteCache",
    "rms_norm": "rows:RMSNorm",
    "softmax": "rows:Softmax",
    "rope": "rows:Rope",
    "gated_activation": "rows:GatedActivation",
}
