"""TileOPs for AMD Instinct GPUs, and for an emulator of the MI300X."""

from tileops.backend import Backend, hookimpl
from tileops_hip import probe
from tileops_hip.kernels import CDNA
from tileops_hip.target import EMULATED, target_of

__version__ = "0.1.0+tl"


@hookimpl
def tileops_backends() -> list[Backend]:
    return [
        Backend(
            name="hip",
            aliases=("rocm",),
            interface_version=1,
            device_type="cuda",  # ROCm PyTorch's name for AMD devices too.
            kernels=CDNA,
            target_of=target_of,
            probe=probe.probe,
            devices=probe.devices,
        ),
        Backend(
            name="hip-sim",
            interface_version=1,
            device_type="cpu",
            kernels=CDNA,
            target_of=lambda device: EMULATED,
            probe=probe.missing_host_tools,
            devices=lambda: ["an emulated gfx942, on the CPU"],
            auto=False,
            simulated=True,
        ),
    ]
