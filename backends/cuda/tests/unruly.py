"""A plugin of `cuda`'s kernels with their rules ignored: the rule's last choice is the default."""

import pkgutil
from functools import cache

import tileops_cuda
from tileops.backend import Backend, Kernel, hookimpl

_PATHS = tileops_cuda.tileops_backends()[0].kernels


class Unruly(Kernel):
    def __init__(self, kernel):
        self._kernel, self.name, self.arguments = kernel, kernel.name, kernel.arguments

    def decline(self, call):
        return self._kernel.decline(call)

    def configs(self, call):
        return self._kernel.configs(call)[::-1]

    def launcher(self, call, config):
        return self._kernel.launcher(call, config)


@cache
def __getattr__(name):
    op, _, index = name.partition("_at_")
    if not index:
        raise AttributeError(name)
    return Unruly(pkgutil.resolve_name(_PATHS[op][int(index)]))


@hookimpl
def tileops_backends():
    kernels = {op: [f"{__name__}:{op}_at_{i}" for i in range(len(_PATHS[op]))] for op in _PATHS}
    return [
        Backend(name="unruly", interface_version=1, device_type="cuda", kernels=kernels, auto=False)
    ]
