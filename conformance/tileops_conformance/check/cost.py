"""What a right kernel costs: its compiled functions' resources, and its time on a device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from tileops_conformance.check.verdict import Function, Speed
from tileops_core import benchmark
from tileops_core.cases import Inputs
from tileops_core.costs import costs
from tileops_core.dispatch import OPERATORS
from tileops_core.errors import CommandError
from tileops_core.plugin import INTERFACE_VERSION, Backend, Call, Kernel
from tileops_core.registry import registry
from tileops_core.routing import decline_reason, describe_call
from tileops_core.spec import Spec
from tileops_core.steps.recipe import Loader, RecipeKernel

_CHECKED = "checked"


def target_for(arch: str) -> Loader:
    for backend in registry().backends.values():
        if found := backend.cross_target(arch):
            return found
    raise CommandError(f"no installed backend compiles for {arch!r}; cuda's names are as sm_90")


def functions(spec: Spec, kernel: Kernel, served: list[Call], arch: str | None) -> list[Function]:
    """Those of the first workload that the kernel takes, or else of a call that it served."""
    if arch is not None and isinstance(kernel, RecipeKernel):
        target = target_for(arch)
        kernel = RecipeKernel(spec.name, kernel.recipe, lambda device: target)
    for call in (*_workload_calls(spec, served[0].device), *served):
        if not decline_reason(kernel, spec, call):
            return [
                Function(p.name, p.registers, p.spilled_bytes, p.shared_bytes, [*p.remarks])
                for p in kernel.profile(call, kernel.configs(call)[0])
            ]
    raise NotImplementedError(f"it declines every call on {arch}")


def _workload_calls(spec: Spec, device: torch.device) -> Iterator[Call]:
    for cost in costs(spec):
        tensors, options = spec.split(cost.arguments)
        call = describe_call(spec, tensors, options, spec.infer(*tensors, *options))
        yield replace(call, device=device)


def speeds(spec: Spec, kernel: Kernel, backend: Backend, device: torch.device) -> Iterator[Speed]:
    """Each forward workload, on the kernel and on the backend's own."""
    kernels = {spec.name: [kernel]}
    registry().add(
        Backend(
            name=_CHECKED,
            interface_version=INTERFACE_VERSION,
            device_type=backend.device_type,
            kernels=kernels,
            auto=False,
        )
    )

    def function(**arguments: Any) -> Any:
        return OPERATORS[spec.name](*spec.split(arguments))

    peaks = benchmark.measure_peaks(device)
    for job in benchmark.select_jobs([spec], backend.name):
        work = job.workload
        if work.backward or work.host or job.backend != backend.name:
            continue
        arguments = work.arguments(Inputs(benchmark.DTYPE, device))
        declined = decline_reason(kernel, spec, describe_call(spec, *spec.split(arguments)))
        del arguments
        with_floor = replace(work, backend=_CHECKED) if work.backend == backend.name else work
        checked = benchmark.Job(spec, with_floor, _CHECKED)
        new, shipped = (benchmark.run_job(one, function, device, peaks) for one in (checked, job))
        yield Speed(new, shipped, declined)
