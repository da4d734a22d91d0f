"""A plugin of `cuda`'s kernels with their rules ignored: the rule's last choice is the default."""

from tileops.backend import Backend, Kernel, hookimpl
from tileops_core.steps.recipe import RecipeKernel
from tileops_cuda.kernels import EVERY
from tileops_cuda.target import target_of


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
    kernels = {
        op: [Unruly(RecipeKernel(op, recipe, target_of)) for recipe in listed]
        for op, listed in EVERY.items()
    }
    return [
        Backend(name="unruly", interface_version=1, device_type="cuda", kernels=kernels, auto=False)
    ]
