"""TileOPs for AMD Instinct GPUs. It has a probe, and no kernels yet."""

from tileops.backend import Backend, hookimpl
from tileops_hip._probe import devices, probe

__version__ = "0.1.0+tl"


@hookimpl
def tileops_backends() -> list[Backend]:
    return [
        Backend(
            name="hip",
            aliases=("rocm",),
            interface_version=1,
            device_type="cuda",  # ROCm PyTorch's name for AMD devices too.
            probe=probe,
            devices=devices,
        )
    ]
