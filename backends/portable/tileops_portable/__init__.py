"""Tile programs that any GPU can run, the glue to TileLang, and the `interpreter` backend."""

from functools import cache
from importlib import metadata
from importlib.util import find_spec

from tileops.backend import Backend, hookimpl
from tileops_portable.interpreter import INTERPRETER
from tileops_portable.kernels import PORTABLE

__version__ = "0.1.0+tl"


TILELANG = "0.1.16"


@cache
def missing_tilelang() -> str | None:
    """Why TileLang cannot be used, found without importing it."""
    remedy = f"run pip install tilelang=={TILELANG}"
    if find_spec("tilelang") is None:
        return f"TileLang is not installed; {remedy}"
    found = next((each.version for each in metadata.distributions(name="tilelang")), "unknown")
    if found.partition("+")[0] != TILELANG:
        return f"TileLang {found} is installed, and the programs need {TILELANG}; {remedy}"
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
