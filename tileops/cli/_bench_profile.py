"""Show what the compiler made of a workload's kernels. None of them is launched."""

from collections.abc import Sequence

import torch

from tileops.cli._common import print_table
from tileops_core.benchmark import DTYPE, Job
from tileops_core.cases import Inputs
from tileops_core.compiling.listing import rehearsal
from tileops_core.dispatch import OPERATORS
from tileops_core.errors import CommandError
from tileops_core.plugin import Profile
from tileops_core.routing import Route, route
from tileops_core.specs import SPECS
from tileops_core.tuning.choice import stored_config


def show(job: Job, device: torch.device) -> None:
    """The sources come first, so that the figures stay on the screen."""
    described = []
    for found in routes(job, device):
        kernel, config = found.require_kernel(), stored_config(found)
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
    tensors, options = job.spec.split(job.workload.arguments(Inputs(DTYPE, device)))
    leaves = [t for t in tensors if t is not None and t.is_floating_point()]
    for leaf in leaves:
        leaf.requires_grad_(job.workload.backward)
    with rehearsal() as calls:
        outputs = [out for out in OPERATORS[job.spec.name](tensors, options) if out.requires_grad]
        if job.workload.backward:
            calls.clear()
            torch.autograd.grad(outputs, leaves, [torch.zeros_like(out) for out in outputs])
    return [route(SPECS[call.op], call, (job.backend, None)) for call in calls]
