"""TileOPs for AMD Instinct GPUs, and for an emulator of the MI300X."""

from tileops.backend import Backend, hookimpl
from tileops_hip import _probe
from tileops_portable import kernel_paths

__version__ = "0.1.0+tl"


@hookimpl
def tileops_backends() -> list[Backend]:
    return [
        Backend(
            name="hip",
            aliases=("rocm",),
            interface_version=1,
            device_type="cuda",  # ROCm PyTorch's name for AMD devices too.
            kernels=kernel_paths("tileops_hip._kernels:on_device"),
            probe=_probe.probe,
            devices=_probe.devices,
        ),
        Backend(
            name="hip-sim",
            interface_version=1,
            device_type="cpu",
            kernels=kernel_paths("tileops_hip._kernels:emulated"),
            probe=_probe.missing_host_tools,
            devices=lambda: ["an emulated gfx942, on the CPU"],
            auto=False,
        ),
    ]
