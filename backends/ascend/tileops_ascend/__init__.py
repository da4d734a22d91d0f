"""TileOPs for the Ascend 910B, and for its simulator."""

from tileops.backend import Backend, hookimpl
from tileops_ascend import probe
from tileops_ascend.device import npu
from tileops_ascend.kernels import KERNELS
from tileops_ascend.simulator import layout
from tileops_ascend.simulator.target import SIMULATOR

__version__ = "0.1.0+tl"


@hookimpl
def tileops_backends() -> list[Backend]:
    return [
        Backend(
            name="ascend",
            aliases=("npu",),
            interface_version=1,
            device_type="npu",
            kernels=KERNELS,
            target_of=lambda device: npu(),
            probe=probe.probe,
            devices=probe.devices,
        ),
        Backend(
            name="ascend-sim",
            interface_version=1,
            device_type="cpu",
            kernels=KERNELS,
            target_of=lambda device: SIMULATOR,
            probe=layout.probe,
            devices=lambda: ["a simulated 910B, on the CPU"],
            auto=False,
            simulated=True,
        ),
    ]
