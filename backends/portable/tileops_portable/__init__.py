"""Tile programs that any GPU can run, the glue to TileLang, and the `interpreter` backend."""

from importlib.util import find_spec

from tileops.backend import Backend, hookimpl
from tileops_portable import (
    attention,
    experts,
    gemm,
    indexer,
    int4,
    latent,
    rows,
    sparse24,
    subquadratic,
)
from tileops_portable.tables import KernelTable, class_name, kernel_table

__version__ = "0.1.0+tl"

__all__ = ["OPS", "KernelTable", "class_name", "kernel_paths", "kernel_table"]

_FAMILIES = (gemm, int4, sparse24, experts, attention, latent, indexer, subquadratic, rows)
OPS = {op: paths for family in _FAMILIES for op, paths in family.OPS.items()}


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
