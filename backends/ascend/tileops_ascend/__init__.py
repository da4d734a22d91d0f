"""TileOPs for the Ascend 910B. It has a probe, and no kernels yet."""

from tileops.backend import Backend, hookimpl
from tileops_ascend._probe import devices, probe

__version__ = "0.1.0+tl"


@hookimpl
def tileops_backends() -> list[Backend]:
    return [
        Backend(
            name="ascend",
            aliases=("npu",),
            interface_version=1,
            device_type="npu",
            probe=probe,
            devices=devices,
        )
    ]
