"""Tile programs that any GPU can run, the glue to TileLang, and the `interpreter` backend."""

from importlib.util import find_spec

from tileops.backend import Backend, hookimpl

__version__ = "0.1.0+tl"

KernelTable = dict[str, list[str]]
"""Each op's kernel classes as `"module:Class"`, in the order to try. Listing imports nothing."""


def kernel_table(package: str, **ops: str) -> KernelTable:
    """From each op's classes, named within the package and apart by spaces."""
    return {op: [f"{package}.{path}" for path in paths.split()] for op, paths in ops.items()}


OPS = kernel_table(
    "tileops_portable",
    gemm="gemm.kernel:TiledGemm",
    activation_backward="rows.activation_backward:ActivationBackward",
    attention="attention.kernel:FlashDecode attention.kernel:FlashAttention",
    attention_backward="attention.kernel:FlashAttentionBackward",
    attention_varlen="attention.kernel:PackedFlashAttention",
    attention_varlen_backward="attention.kernel:PackedFlashAttentionBackward",
    merge_attention="rows.merge_attention:MergeAttention",
    merge_attention_backward="rows.merge_attention:MergeAttentionBackward",
    write_cache_="rows.write_cache:WriteCache",
    mla_decode="latent.kernel:MLADecode",
    sparse_mla="latent.kernel:SparseMLA",
    sparse_mla_backward="latent.backward:SparseMLABackward",
    pack_mla_cache="latent.pack:PackMLACache",
    index_scores="indexer.scores:IndexScores",
    topk_indices="indexer.topk:TopKIndices",
    rope="rows.rope:Rope",
    rope_table_backward="rows.rope:RopeTableBackward",
    rms_norm="rows.rms_norm:RMSNorm",
    rms_norm_backward="rows.rms_norm_backward:RMSNormBackward",
    softmax="rows.softmax:Softmax",
    softmax_backward="rows.softmax:SoftmaxBackward",
    gated_activation="rows.gated_activation:GatedActivation",
    gated_activation_backward="rows.gated_activation:GatedActivationBackward",
)


def class_name(path: str) -> str:
    return path.partition(":")[2]


def kernel_paths(bound: str, ops: KernelTable = OPS) -> KernelTable:
    """A `Backend.kernels` for the `BoundKernels` that lie at `"module:name"`."""
    return {op: [f"{bound}.{class_name(path)}" for path in paths] for op, paths in ops.items()}


def missing_tilelang() -> str | None:
    """Why TileLang cannot be imported, found without importing it."""
    if find_spec("tilelang") is None:
        return "TileLang is not installed; run pip install tilelang==0.1.16"
    return None


@hookimpl
def tileops_backends() -> list[Backend]:
    return [
        Backend(
            name="interpreter",
            interface_version=1,
            device_type="cpu",
            kernels=kernel_paths("tileops_portable.interpreter.kernels:interpreted"),
            probe=missing_tilelang,
            devices=lambda: ["the CPU, through NumPy"],
            auto=False,
        )
    ]
