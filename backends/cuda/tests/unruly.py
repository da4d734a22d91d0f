"""A plugin of `cuda`'s kernels with their rules ignored: the rule's last choice is the default."""

import tileops_cuda
from tileops.backend import Backend, Kernel, hookimpl


class Unruly(Kernel):
    def __init__(self, kernel):
        self._kernel, self.name, self.arguments = kernel, kernel.name, kernel.arguments

    def decline(self, call):
        return self._kernel.decline(call)

    def configs(self, call):
        return self._kernel.configs(call)[::-1]

    def launcher(self, call, config):
        return self._kernel.launcher(call, config)


@hookimpl
def tileops_backends():
    ruly = tileops_cuda.tileops_backends()[0].kernels
    kernels = {op: [*map(Unruly, listed)] for op, listed in ruly.items()}
    return [
        Backend(name="unruly", interface_version=1, device_type="cuda", kernels=kernels, auto=False)
    ]
