"""DeepSeek's latent attention."""

from tileops_portable.tables import kernel_table

OPS = kernel_table(
    __name__,
    mla_decode="kernel:MLADecode",
    sparse_mla="kernel:SparseMLA",
    sparse_mla_backward="backward:SparseMLABackward",
    pack_mla_cache="pack:PackMLACache",
)
