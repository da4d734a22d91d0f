"""Each op's kernel on each target, as `npu.<op>` and `simulator.<op>`, made at its first use."""

import pkgutil
from collections.abc import Callable
from functools import cache

from tileops.backend import Kernel
from tileops_ascend._device import NPU
from tileops_ascend._kernels import CLASSES
from tileops_ascend._simulator.target import Simulator
from tileops_ascend._target import Target


class BoundKernels:
    def __init__(self, make_target: Callable[[], Target]) -> None:
        self._target = cache(make_target)

    def __getattr__(self, op: str) -> Kernel:
        if op not in CLASSES:
            raise AttributeError(op)
        kernel: Kernel = pkgutil.resolve_name(f"{__package__}.{CLASSES[op]}")(self._target())
        setattr(self, op, kernel)
        return kernel


npu, simulator = BoundKernels(NPU), BoundKernels(Simulator)
