"""TileOPs for NVIDIA GPUs from Ampere on."""

from tileops.backend import Backend, hookimpl
from tileops_cuda.probe import describe_devices, missing_requirement
from tileops_portable import kernel_paths

__version__ = "0.1.0+tl"

_HOPPER_OPS = (
    "gemm",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
)


@hookimpl
def tileops_backends() -> list[Backend]:
    ampere = kernel_paths("tileops_cuda.kernels:ampere")
    portable = kernel_paths("tileops_cuda.kernels:portable")
    # A Hopper kernel goes before the op's last, general one, and after any for special shapes.
    hopper = {
        op: [*portable[op][:-1], f"tileops_cuda.kernels:hopper.{op}", portable[op][-1]]
        for op in _HOPPER_OPS
    }
    return [
        Backend(
            name=name,
            interface_version=1,
            device_type="cuda",
            kernels=kernels,
            probe=missing_requirement,
            devices=describe_devices,
            auto=name == "cuda",
        )
        for name, kernels in (("cuda", portable | hopper), ("cuda-sm80", ampere))
    ]
