"""A complete third-party backend: `rms_norm` on the CPU, from each row's Euclidean length.

pip install examples/backend
tileops conformance --backend example --op rms_norm
"""

import math

import torch
from torch import Tensor

from tileops.backend import Backend, Call, Config, Kernel, Launcher, hookimpl


class EuclideanRMSNorm(Kernel):
    """`sqrt(mean(x²) + eps)` is the hypotenuse of `|x| / sqrt(width)` and `sqrt(eps)`."""

    name = "euclidean_rms_norm"
    # TileOPs declines for us any call that sets an argument not named here.
    arguments = ("x", "weight", "eps", "weight_offset")
    deterministic = True

    def decline(self, call: Call) -> str | None:
        if math.prod(call.tensors["x"].shape) > 1 << 28:
            return "its float64 copy of x would take more than 2 GiB"
        return None

    def launcher(self, call: Call, config: Config) -> Launcher:
        # This runs once for each set of shapes and options. A real backend compiles here.
        root_width = math.sqrt(call.tensors["x"].shape[-1])
        root_eps = torch.tensor(math.sqrt(call.options["eps"]), dtype=torch.float64)
        offset = call.options["weight_offset"]

        def launch(x: Tensor, weight: Tensor | None, out: Tensor) -> None:
            length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float64)
            normed = x / torch.hypot(length / root_width, root_eps)
            out.copy_(normed if weight is None else normed * (weight.double() + offset))

        return launch


@hookimpl
def tileops_backends() -> list[Backend]:
    return [
        Backend(
            name="example",
            interface_version=1,
            device_type="cpu",
            kernels={"rms_norm": [EuclideanRMSNorm()]},
            devices=lambda: ["the CPU"],
            auto=False,  # Installing it changes nothing until a user asks for it by name.
        )
    ]
