"""TileOPs for NVIDIA GPUs from Ampere on."""

from tileops.backend import Backend, hookimpl
from tileops_cuda.kernels import AMPERE, EVERY
from tileops_cuda.probe import describe_bundles, describe_devices, missing_requirement
from tileops_cuda.target import ampere_target_of, cross_target, target_of

__version__ = "0.1.0+tl"


@hookimpl
def tileops_backends() -> list[Backend]:
    tables = ("cuda", EVERY, target_of), ("cuda-sm80", AMPERE, ampere_target_of)
    return [
        Backend(
            name=name,
            interface_version=1,
            device_type="cuda",
            kernels=kernels,
            probe=missing_requirement,
            devices=describe_devices,
            bundles=describe_bundles,
            auto=name == "cuda",
            target_of=target,
            cross_target=cross_target,
        )
        for name, kernels, target in tables
    ]
