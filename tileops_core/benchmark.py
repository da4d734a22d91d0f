"""Time a spec's workloads beside their peers, and check the results in the same run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops_core import timing
from tileops_core.cases import Inputs, Workload
from tileops_core.plan import record_calls
from tileops_core.selection import use_backend
from tileops_core.spec import Spec

DTYPE = torch.bfloat16
# Rounding to DTYPE alone costs eps / 2, and a misplaced or unwritten value costs about 1.
ERROR_LIMIT = 4 * torch.finfo(DTYPE).eps
_OURS = "TileOPs"


class Job(NamedTuple):
    spec: Spec
    workload: Workload
    backend: str


class Peaks(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


@dataclass
class Result:
    """One workload's outcome. With a `failure`, it has no time."""

    op: str
    workload: str
    backend: str
    host: bool
    floor: float | None
    kernels: list[str] = field(default_factory=list)
    failure: str | None = None
    error: float | None = None
    seconds: float | None = None
    peer_seconds: dict[str, float] = field(default_factory=dict)
    peer_failures: dict[str, str] = field(default_factory=dict)
    best_peer: str | None = None
    ratio: float | None = None
    floor_met: bool | None = None
    flops: int | None = None
    nbytes: int | None = None
    bound: str | None = None
    roofline_share: float | None = None


def select_jobs(specs: Sequence[Spec], backend: str) -> list[Job]:
    """The default backend runs every workload, each on the backend that it is meant for.

    Another runs those meant for it or, if there are none, the default backend's.
    """
    jobs = [Job(spec, work, work.backend) for spec in specs for work in spec.workloads()]
    if backend == Workload.backend:
        return jobs
    own = [job for job in jobs if job.backend == backend]
    return own or [job._replace(backend=backend) for job in jobs if job.backend == Workload.backend]


def measure_peaks(device: torch.device) -> Peaks:
    source = torch.randn(512 << 20 >> 1, dtype=DTYPE, device=device)
    target = torch.empty_like(source)
    # Zeros draw too little power to lower the clock, so their product shows the ceiling.
    side = 8192
    zeros = torch.zeros(side, side, dtype=DTYPE, device=device)
    seconds = timing.device_seconds(
        {"copy": lambda: torch.neg(source, out=target), "matrix": lambda: zeros @ zeros.T}
    )
    return Peaks(2 * source.nbytes / seconds["copy"], 2 * side**3 / seconds["matrix"])


def run_job(job: Job, function: Callable[..., Any], device: torch.device, peaks: Peaks) -> Result:
    """Measure `function`, the op's public form. A failure spoils only this result."""
    floor = job.workload.floor if job.backend == job.workload.backend else None
    result = Result(job.spec.name, job.workload.name, job.backend, job.workload.host, floor)
    try:
        with use_backend(job.backend), torch.no_grad():
            _measure(job, function, device, result)
    except Exception as error:
        result.failure = _describe(error)
    else:
        _compare(result, peaks)
    return result


def _measure(job: Job, function: Callable[..., Any], device: torch.device, result: Result) -> None:
    spec, workload = job.spec, job.workload
    arguments = workload.arguments(Inputs(DTYPE, device))
    tensors, options = spec.split(arguments)
    result.flops, result.nbytes = spec.roofline(tensors, options)
    wide = tuple(t.float() if t is not None and t.dtype == DTYPE else t for t in tensors)
    expected = spec.reference(**spec.named(wide, options))[0]
    del wide

    ours = partial(function, **arguments)
    with record_calls() as calls:
        output = ours()
    result.kernels = [served.kernel for served in calls]
    result.error = _checked_error(output, expected)

    contenders: dict[str, Callable[[], object]] = {_OURS: ours}
    for name, peer in workload.peers.items():
        run = partial(peer, **arguments)
        try:
            _checked_error(run(), expected)
            if not workload.host:
                timing.device_seconds({name: run}, repeats=1)  # It may refuse graph capture.
        except Exception as error:
            result.peer_failures[name] = _describe(error)
        else:
            contenders[name] = run
    if workload.host:
        seconds = timing.host_seconds(contenders, device)
    else:
        seconds = timing.device_seconds(contenders)
    _checked_error(ours(), expected)  # Again, in case repeated launches spoil a workspace.
    result.seconds = seconds.pop(_OURS)
    result.peer_seconds = seconds


def _checked_error(output: Tensor | tuple[Tensor, ...], expected: Tensor) -> float:
    """The worst error, relative to the element's size plus its row's typical size."""
    actual = output[0] if isinstance(output, tuple) else output
    if actual.shape != expected.shape:
        raise ArithmeticError(f"wrong shape: {list(actual.shape)} for {list(expected.shape)}")
    size = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt()
    error = ((actual - expected).abs() / size.clamp_min(torch.finfo(DTYPE).tiny)).max().item()
    if not error <= ERROR_LIMIT:
        raise ArithmeticError(f"wrong result: error {error:.3g}, limit {ERROR_LIMIT:.3g}")
    return error


def _compare(result: Result, peaks: Peaks) -> None:
    assert result.seconds is not None and result.flops is not None and result.nbytes is not None
    if result.peer_seconds:
        result.best_peer = min(result.peer_seconds, key=result.peer_seconds.__getitem__)
        result.ratio = result.peer_seconds[result.best_peer] / result.seconds
        if result.floor is not None:
            result.floor_met = result.ratio >= result.floor
    if not result.host:
        compute = result.flops / peaks.flops_per_second
        memory = result.nbytes / peaks.bytes_per_second
        result.bound = "compute" if compute > memory else "memory"
        result.roofline_share = max(compute, memory) / result.seconds


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
