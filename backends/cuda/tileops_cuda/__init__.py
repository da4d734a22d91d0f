"""TileOPs for NVIDIA GPUs from Ampere on."""

from tileops.backend import Backend, hookimpl
from tileops_cuda.probe import describe_devices, probe
from tileops_portable import OPS

__version__ = "0.1.0+tl"

_HOPPER_OPS = ("gemm", "attention")


@hookimpl
def tileops_backends() -> list[Backend]:
    ampere = {op: [f"tileops_cuda.kernels:ampere.{op}"] for op in OPS}
    hopper = {op: [f"tileops_cuda.kernels:hopper.{op}", *ampere[op]] for op in _HOPPER_OPS}
    return [
        Backend(
            name=name,
            interface_version=1,
            device_type="cuda",
            kernels=kernels,
            probe=probe,
            devices=describe_devices,
            auto=name == "cuda",
        )
        for name, kernels in (("cuda", ampere | hopper), ("cuda-sm80", ampere))
    ]
