"""What a right kernel costs: its compiled functions' resources, and its time on a device."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from tileops._get_op import workload_function
from tileops_conformance.check.verdict import Function, Speed
from tileops_conformance.generated import forward_of
from tileops_core import benchmark
from tileops_core.compiling.listing import cross_target
from tileops_core.costs import costs
from tileops_core.plugin import Backend, Call, Kernel
from tileops_core.registry import registry
from tileops_core.routing import decline_reason, describe_call
from tileops_core.spec import Spec
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import RecipeKernel

_CHECKED = "checked"


def functions(spec: Spec, kernel: Kernel, served: list[Call], arch: str | None) -> list[Function]:
    """Those of the first workload that the kernel takes, or else of a call that it served."""
    if arch is not None and isinstance(kernel, RecipeKernel):
        _, target = cross_target(arch)
        kernel = RecipeKernel(spec.name, kernel.recipe, lambda device: target)
    for call in (*_workload_calls(spec, served[0].device).values(), *served):
        if not decline_reason(kernel, spec, call):
            return [
                Function(p.name, p.registers, p.spilled_bytes, p.shared_bytes, [*p.remarks])
                for p in kernel.profile(call, kernel.configs(call)[0])
            ]
    raise NotImplementedError(f"it declines every call on {arch}")


def _workload_calls(spec: Spec, device: torch.device) -> dict[str, Call]:
    calls = {}
    for cost in costs(spec):
        tensors, options = spec.split(cost.arguments)
        call = describe_call(spec, tensors, options, spec.infer(*tensors, *options))
        calls[cost.name] = replace(call, device=device)
    return calls


def speeds(spec: Spec, kernel: Kernel, backend: Backend, device: torch.device) -> Iterator[Speed]:
    """Each workload, on the kernel and on the backend's own. A backward op's are whole passes."""
    kernels = {op: registry().kernels(backend, op)[0] for op in SPECS} | {spec.name: [kernel]}
    registry().add(
        replace(backend, name=_CHECKED, aliases=(), auto=False, extends=None, kernels=kernels)
    )
    forward, calls = forward_of(spec), _workload_calls(spec, device)
    timed, peaks = forward or spec, benchmark.measure_peaks(device)

    def run(job: benchmark.Job) -> benchmark.Result:
        return benchmark.run_job(job, workload_function(timed), device, peaks)

    for job in benchmark.select_jobs([timed], backend.name):
        work = job.workload
        name = f"{timed.name} {work.name}" if forward else work.name
        if name not in calls or job.backend != backend.name:
            continue
        if reason := decline_reason(kernel, spec, calls[name]):
            yield Speed(name, declined=reason)
            continue
        with_floor = replace(work, backend=_CHECKED) if work.backend == backend.name else work
        yield Speed(name, run(benchmark.Job(timed, with_floor, _CHECKED)), run(job))
