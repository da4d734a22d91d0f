"""Tile programs that any GPU can run, the glue to TileLang, and the `interpreter` backend."""

from importlib.util import find_spec

from tileops.backend import Backend, hookimpl

__version__ = "0.1.0+tl"

OPS = ("gemm", "activation_backward", "attention", "rms_norm", "rms_norm_backward")
"""The ops that have a portable kernel, named here so that listing them imports no TileLang."""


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
            kernels={op: [f"tileops_portable.interpreter.kernels:{op}"] for op in OPS},
            probe=missing_tilelang,
            devices=lambda: ["the CPU, through NumPy"],
            auto=False,
        )
    ]
