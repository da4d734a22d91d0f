"""Show what the compiler made of a workload's kernels. Nothing is launched."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.cli._common import CommandError, print_table
from tileops_core import autograd
from tileops_core.benchmark import DTYPE, Job
from tileops_core.cases import Inputs
from tileops_core.plugin import Profile
from tileops_core.routing import Route, describe_call, route
from tileops_core.selection import Selection
from tileops_core.spec import Options, Spec, Tensors
from tileops_core.specs import SPECS


def show(job: Job, device: torch.device) -> None:
    """The sources come first, so that the figures stay on the screen."""
    described = []
    for found in routes(job, device):
        kernel = found.require_kernel()
        config = kernel.configs(found.call)[0]
        described.append((found.call.op, kernel.name, config, kernel.profile(found.call, config)))
    profiles = [profile for *_, some in described for profile in some]
    if not profiles:
        names = ", ".join(dict.fromkeys(name for _, name, *_ in described)) or "no kernel"
        raise CommandError(
            f"backend {job.backend!r} has no profile of {job.spec.name} {job.workload.name}, which "
            f"runs {names}; a compiled kernel gives one through `tileops.backend.Kernel.profile`"
        )
    for source in dict.fromkeys(profile.source for profile in profiles):
        print(source.rstrip(), end="\n\n")
    print(f"{job.spec.name} {job.workload.name}, on {job.backend}")
    for op, name, config, some in described:
        settings = "".join(f" {key}={value}" for key, value in config.items())
        print(f"\n{op}: {name}{settings}")
        _print_figures(some)


def _print_figures(profiles: Sequence[Profile]) -> None:
    if not profiles:
        print("  it gives no profile")
        return
    rows = [["  function", "registers", "spilled bytes", "shared bytes"]]
    for profile in profiles:
        figures = profile.registers, profile.spilled_bytes, profile.shared_bytes
        rows.append([f"  {profile.name}", *("unknown" if x is None else f"{x:,}" for x in figures)])
    print_table(rows)
    for profile in profiles:
        for remark in profile.remarks:
            print(f"  {profile.name}: {remark}")


def routes(job: Job, device: torch.device) -> list[Route]:
    """Where the workload's calls go: the op's own, or those of its backward pass."""
    found: list[Route] = []

    def pretend(spec: Spec, tensors: Tensors, options: Options) -> tuple[Tensor, ...]:
        call = describe_call(spec, tensors, options)
        found.append(route(spec, call, (job.backend, None)))
        return tuple(
            torch.empty_strided(out.shape, out.stride, dtype=out.dtype, device=device).zero_()
            for out in call.outputs.values()
        )

    def pretend_by_name(_: Selection, op: str, /, **arguments: Any) -> tuple[Tensor, ...]:
        return pretend(SPECS[op], *SPECS[op].split(arguments))

    tensors, options = job.spec.split(job.workload.arguments(Inputs(DTYPE, device)))
    forward = partial(pretend, job.spec, options=options)
    if not job.workload.backward:
        forward(tensors)
        return found
    leaves = [t.requires_grad_() for t in tensors if t is not None and t.is_floating_point()]
    context = autograd.Context(job.spec, options, (job.backend, None), pretend_by_name)
    outputs = [out for out in autograd.record(forward, context, *tensors) if out.requires_grad]
    found.clear()
    torch.autograd.grad(outputs, leaves, [torch.zeros_like(out) for out in outputs])
    return found
