"""The `reference` backend: each spec's PyTorch reference, on any device."""

import torch
from torch import Tensor

from tileops_core.checks import FP8
from tileops_core.plugin import INTERFACE_VERSION, Backend, Call, Config, Kernel, Launcher
from tileops_core.spec import Spec
from tileops_core.specs import SPECS
from tileops_core.torch_private import no_autocast


class ReferenceKernel(Kernel):
    """Computes in at least float32 and rounds once, as accelerator kernels do."""

    deterministic = True

    def __init__(self, spec: Spec, name: str = "reference") -> None:
        self.name = name
        self.arguments = tuple(spec.parameters)
        self._spec = spec

    def launcher(self, call: Call, config: Config) -> Launcher:
        names = self._spec.tensor_names
        if call.device.type == "meta":
            return lambda *tensors: None  # Some references read lengths, which have no values here.

        def launch(*tensors: Tensor | None) -> None:
            given = tensors if self._spec.mutates else map(_widen, tensors)
            inputs = dict(zip(names, given, strict=False))
            with torch.no_grad(), no_autocast():
                results = self._spec.reference(**inputs, **call.options)
                for out, result in zip(
                    tensors[len(names) :], results, strict=not self._spec.mutates
                ):
                    assert out is not None
                    out.copy_(result)

        return launch


def _widen(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or tensor.dtype not in (torch.float16, torch.bfloat16, FP8):
        return tensor
    return tensor.float()


REFERENCE_KERNELS = {name: [ReferenceKernel(spec)] for name, spec in SPECS.items()}
REFERENCE = Backend(
    name="reference",
    interface_version=INTERFACE_VERSION,
    device_type=None,
    kernels=REFERENCE_KERNELS,
    devices=lambda: ["any PyTorch device"],
    auto=False,
)
