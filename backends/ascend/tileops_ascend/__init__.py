"""TileOPs for the Ascend 910B, and for its simulator."""

from tileops.backend import Backend, hookimpl
from tileops_ascend import _probe
from tileops_ascend._kernels import CLASSES
from tileops_ascend._simulator import layout

__version__ = "0.1.0+tl"


def _kernel_paths(target: str) -> dict[str, list[str]]:
    return {op: [f"tileops_ascend._kernels.bound:{target}.{op}"] for op in CLASSES}


@hookimpl
def tileops_backends() -> list[Backend]:
    return [
        Backend(
            name="ascend",
            aliases=("npu",),
            interface_version=1,
            device_type="npu",
            kernels=_kernel_paths("npu"),
            probe=_probe.probe,
            devices=_probe.devices,
        ),
        Backend(
            name="ascend-sim",
            interface_version=1,
            device_type="cpu",
            kernels=_kernel_paths("simulator"),
            probe=layout.probe,
            devices=lambda: ["a simulated 910B, on the CPU"],
            auto=False,
        ),
    ]
