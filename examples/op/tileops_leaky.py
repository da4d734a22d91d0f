"""A plugin with an op of its own: a leaky ReLU, its backward pass, and a kernel."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops.backend import (
    FLOATS,
    Backend,
    Backward,
    Call,
    Case,
    Check,
    Config,
    Inputs,
    Kernel,
    Launcher,
    Output,
    Spec,
    Workload,
    check_dtype,
    check_number,
    hookimpl,
)


class Leaky(Spec):
    """`x` where that is above 0, and `slope * x` elsewhere."""

    name = "leaky"

    def infer(self, x: Tensor, slope: float = 0.01) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_number("slope", slope)
        return (Output(x.shape, x.dtype),)

    def reference(self, x: Tensor, slope: float) -> tuple[Tensor, ...]:
        return (x.where(x > 0, slope * x),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return x.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        (dx,) = backward.run("leaky_backward", grad=backward.grads[0], **backward.arguments)
        return {"x": dx}

    def cases(self) -> Iterator[Case]:
        checks = Check.VALUES | Check.GRADIENTS | Check.TRACING | Check.CONFIGS
        yield Case(
            "ragged", "37x111", lambda make: {"x": make.randn(37, 111), "slope": 0.3}, checks
        )
        yield Case("views", "transposed", lambda make: {"x": make.randn(8, 5).T})

    def workloads(self) -> Iterator[Workload]:
        def arguments(make: Inputs) -> dict[str, Any]:
            return {"x": make.randn(16384, 4096)}

        peers = {"PyTorch": lambda x: torch.nn.functional.leaky_relu(x)}
        yield Workload("16384x4096", arguments, peers, floor=0.95)
        yield Workload("backward 16384x4096", arguments, peers, backward=True)


class LeakyBackward(Spec):
    """The gradient of `leaky`."""

    name = "leaky_backward"

    def infer(self, grad: Tensor, x: Tensor, slope: float = 0.01) -> tuple[Output, ...]:
        return Leaky().infer(x, slope)

    def reference(self, grad: Tensor, x: Tensor, slope: float) -> tuple[Tensor, ...]:
        return (grad.where(x > 0, slope * grad),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return x.numel()

    def cases(self) -> Iterator[Case]:
        yield Case("basic", "9", lambda make: {"grad": make.randn(9), "x": make.randn(9)})


class Chunked(Kernel):
    """In PyTorch, so that it runs anywhere. Tuning chooses how many chunks it takes."""

    name = "chunked"
    arguments = ("x", "slope")

    def configs(self, call: Call) -> list[Config]:
        return [{"chunks": 1}, {"chunks": 4}]

    def launcher(self, call: Call, config: Config) -> Launcher:
        def launch(x: Tensor, out: Tensor) -> None:
            parts = (t.reshape(-1).chunk(config["chunks"]) for t in (x, out))
            for source, target in zip(*parts, strict=True):
                target.copy_(torch.nn.functional.leaky_relu(source, call.options["slope"]))

        return launch


@hookimpl
def tileops_specs() -> list[Spec]:
    return [Leaky(), LeakyBackward()]


@hookimpl
def tileops_backends() -> list[Backend]:
    kernels = {"leaky": [Chunked()]}
    return [
        Backend(name="leaky", interface_version=1, device_type=None, kernels=kernels, auto=False)
    ]
