"""Tile programs that any GPU can run, the glue to TileLang, and the `interpreter` backend."""

from importlib.util import find_spec

from tileops.backend import Backend, hookimpl
from tileops_portable.interpreter import INTERPRETER
from tileops_portable.kernels import PORTABLE

__version__ = "0.1.0+tl"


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
            kernels=PORTABLE,
            target_of=lambda device: INTERPRETER,
            probe=missing_tilelang,
            devices=lambda: ["the CPU, through NumPy"],
            auto=False,
            simulated=True,
        )
    ]
