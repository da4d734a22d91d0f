"""Tile programs that any GPU can run, the glue to TileLang, and the `interpreter` backend."""

from tileops.backend import Backend, hookimpl
from tileops_portable.interpreter import INTERPRETER
from tileops_portable.kernels import PORTABLE
from tileops_portable.probe import missing_tilelang

__version__ = "0.1.0+tl"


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
