"""Tile programs that any GPU can run, the glue to TileLang, and the `interpreter` backend."""

from importlib.util import find_spec

from tileops.backend import Backend, hookimpl

__version__ = "0.1.0+tl"

OPS: dict[str, tuple[str, ...]] = {
    "gemm": ("gemm",),
    "activation_backward": ("activation_backward",),
    "attention": ("decode", "attention"),
    "attention_backward": ("attention_backward",),
    "attention_varlen": ("attention_varlen",),
    "attention_varlen_backward": ("attention_varlen_backward",),
    "merge_attention": ("merge_attention",),
    "merge_attention_backward": ("merge_attention_backward",),
    "write_cache_": ("write_cache",),
    "rope": ("rope",),
    "rope_table_backward": ("rope_table_backward",),
    "rms_norm": ("rms_norm",),
    "rms_norm_backward": ("rms_norm_backward",),
}
"""Each op's keys in `kernels.KERNELS`, in the order to try. Listing them imports no TileLang."""


def kernel_paths(namespace: str) -> dict[str, list[str]]:
    """A `Backend.kernels` for the result of `kernels.bind`, which lies at `"module:name"`."""
    return {op: [f"{namespace}.{key}" for key in keys] for op, keys in OPS.items()}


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
