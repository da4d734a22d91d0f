"""Time a spec's workloads beside their peers, and check the results in the same run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
from msgspec import Meta
from torch import Tensor

from tileops_core import timing
from tileops_core.cases import Inputs, Workload
from tileops_core.checks import FP8
from tileops_core.devices import moved
from tileops_core.plan import record_calls
from tileops_core.registry import device_of
from tileops_core.selection import use_backend
from tileops_core.spec import Spec
from tileops_core.specs import specialists
from tileops_core.torch_private import no_donated_buffers

DTYPE = torch.bfloat16
# Rounding to DTYPE alone costs eps / 2, and a misplaced or unwritten value costs about 1.
ERROR_LIMIT = 4 * torch.finfo(DTYPE).eps
_OURS = "TileOPs"
_RECORDED = " (recorded)"
# What a result file may hold. Within these bounds, every rate is finite.
Figure = Annotated[float, Meta(ge=0, le=1e30)]
Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]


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
    floor: Figure | None
    floor_unit: Literal["peer", "copy", "TFLOP/s"]
    kernels: list[str] = field(default_factory=list)
    failure: str | None = None
    error: Figure | None = None
    seconds: Positive | None = None
    peer_seconds: dict[str, Positive] = field(default_factory=dict)
    peer_failures: dict[str, str] = field(default_factory=dict)
    best_peer: str | None = None
    ratio: Positive | None = None
    speed: Figure | None = None
    """In `floor_unit`."""
    floor_met: bool | None = None
    flops: Figure | None = None
    nbytes: Figure | None = None
    bound: str | None = None
    roofline_share: Figure | None = None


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
    found = device_of(device)
    source = torch.randn(512 << 20 >> 1, dtype=DTYPE, device=found.home).to(device)
    target = torch.empty_like(source)
    # Zeros draw too little power to lower the clock, so their product shows the ceiling.
    side = 8192 if found.has.large_cases else 1024
    zeros = torch.zeros(side, side, dtype=DTYPE, device=device)
    runs = {"copy": lambda: torch.neg(source, out=target), "matrix": lambda: zeros @ zeros.T}
    seconds = timing.device_seconds(runs, device, 30 if found.has.large_cases else 3)
    return Peaks(2 * source.nbytes / seconds["copy"], 2 * side**3 / seconds["matrix"])


def run_job(job: Job, function: Callable[..., Any], device: torch.device, peaks: Peaks) -> Result:
    """Measure `function`, the op's public form. A failure spoils only this result."""
    work = job.workload
    floor = work.floor if job.backend == work.backend else None
    result = Result(job.spec.name, work.name, job.backend, work.host, floor, work.floor_unit)
    try:
        with use_backend(job.backend), torch.no_grad(), no_donated_buffers():
            _measure(job, function, device, result)
    except Exception as error:
        result.failure = _describe(error)
    else:
        _compare(result, peaks, work)
    return result


def _measure(job: Job, function: Callable[..., Any], device: torch.device, result: Result) -> None:
    spec, workload = job.spec, job.workload
    arguments = moved(workload.arguments(Inputs(DTYPE, device_of(device).home)), device)
    result.flops, result.nbytes = spec.roofline(*spec.split(arguments))
    check: Callable[[Any, Any], float]
    bind, check = _bind_call, _checked_error
    if workload.compared is not None:
        check = partial(_checked_part, partial(workload.compared, arguments))
    if workload.backward:
        bind, check = _bind_backward, _checked_gradients
        result.flops = int(spec.backward_cost * result.flops)
    wide = {n: x.float() if _is_data(x) else x for n, x in arguments.items()}
    expected: Any
    if workload.backward:
        with use_backend("reference"):
            expected = bind(function, wide)()
    else:
        expected = spec.reference(**spec.named(*spec.split(wide)))[0]
    del wide

    ours = bind(function, arguments)
    with record_calls() as calls:
        output = ours()
    result.kernels = [served.kernel for served in calls]
    result.error = check(output, expected)
    if workload.backward:
        result.nbytes = _backward_bytes(function, arguments)

    contenders: dict[str, Callable[[], object]] = {_OURS: ours}
    torch.compiler.reset()  # Past its limit of variants, a compiled peer would run eagerly.
    peer_arguments = workload.for_peers(arguments)
    peers = {
        name: (peer, peer_arguments) for name, peer in {**workload.peers, **workload.rivals}.items()
    }
    if device.type == "cuda" and not workload.host:
        peers |= _specialists(job, arguments, peer_arguments)
    for name, (peer, given) in peers.items():
        try:
            run = bind(peer, given)
            output = run()
            if name not in workload.rivals:
                check(output, expected)
            if not (workload.host or workload.backward):
                # It may refuse graph capture.
                timing.device_seconds({name: run}, device, 1, brief=True)
        except Exception as error:
            result.peer_failures[name] = _describe(error)
        else:
            contenders[name] = run
    if workload.host:
        seconds = timing.host_seconds(contenders, device)
    else:
        seconds = timing.device_seconds(contenders, device, eager=workload.backward)
    check(ours(), expected)  # Again, in case repeated launches spoil a workspace.
    result.seconds = seconds.pop(_OURS)
    result.peer_seconds = seconds
    for name, by_card in workload.recorded.items():
        if name not in seconds and (card := device_of(device).name()) in by_card:
            result.peer_seconds[name + _RECORDED] = by_card[card]


def _specialists(
    job: Job, arguments: dict[str, Any], prepared: dict[str, Any]
) -> dict[str, tuple[Callable[..., Any], dict[str, Any]]]:
    """Each with its arguments, which are the peers' if those differ from ours only in layout."""
    given = prepared if prepared.keys() == arguments.keys() else arguments
    found = specialists.installed(job.spec.name, given, job.workload.backward)
    return {name: (peer, given) for name, peer in found}


def _is_data(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (DTYPE, FP8)


def _bind_call(function: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], Any]:
    return partial(function, **arguments)


def _bind_backward(function: Callable[..., Any], arguments: dict[str, Any]) -> partial[Any]:
    """Run the forward pass now, and return its backward pass for fixed incoming gradients."""
    leaves = {
        name: x.detach().requires_grad_()
        for name, x in arguments.items()
        if isinstance(x, Tensor) and x.is_floating_point()
    }
    with torch.enable_grad():
        out = function(**{**arguments, **leaves})
    outputs = [x for x in (out if isinstance(out, tuple) else (out,)) if x.requires_grad]
    make = Inputs(DTYPE, device_of(outputs[0].device).home, seed=1)
    grads = [make.randn(*x.shape).to(x) for x in outputs]
    return partial(torch.autograd.grad, outputs, list(leaves.values()), grads, retain_graph=True)


def _backward_bytes(function: Callable[..., Any], arguments: dict[str, Any]) -> int:
    """It reads the incoming gradients and what the forward pass saved, and writes the others."""
    touched: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        touched.append(tensor.detach())
        return touched[-1]

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backward = _bind_backward(function, arguments)
    touched += [*backward.args[-1], *backward()]
    # A gradient may be another's memory, as a sum's is.
    return sum(
        {t.data_ptr(): min(t.nbytes, t.untyped_storage().nbytes()) for t in touched}.values()
    )


def _checked_gradients(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """A gradient's row can cancel to nothing, so its heads, and the whole, set the scale too."""
    errors = []
    for actual, right in zip(found, expected, strict=True):
        if right.dim() > 2:
            actual, right = actual.flatten(-2), right.flatten(-2)
        errors.append(_checked_error(actual, right, float(right.square().mean().sqrt())))
    return max(errors)


def _checked_part(part: Callable[[Tensor], Tensor], output: Tensor, expected: Tensor) -> float:
    return _checked_error(part(output), part(expected))


def _checked_error(
    output: Tensor | tuple[Tensor, ...], expected: Tensor, least_size: float = 0.0
) -> float:
    """The worst error, relative to the element's size plus its row's typical size."""
    actual = output[0] if isinstance(output, tuple) else output
    if actual.shape != expected.shape:
        raise ArithmeticError(f"wrong shape: {list(actual.shape)} for {list(expected.shape)}")
    if not expected.is_floating_point():
        if wrong := int((actual != expected).sum()):
            raise ArithmeticError(f"wrong result: {wrong} of {expected.numel()} integers differ")
        return 0.0
    if (masked := expected.isinf() & (actual == expected)).any():
        actual, expected = actual.masked_fill(masked, 0), expected.masked_fill(masked, 0)
    size = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt() + least_size
    error = ((actual - expected).abs() / size.clamp_min(torch.finfo(DTYPE).tiny)).max().item()
    if not error <= ERROR_LIMIT:
        raise ArithmeticError(f"wrong result: error {error:.3g}, limit {ERROR_LIMIT:.3g}")
    return error


def _compare(result: Result, peaks: Peaks, work: Workload) -> None:
    assert result.seconds is not None and result.flops is not None and result.nbytes is not None
    if result.peer_seconds:
        result.best_peer = min(result.peer_seconds, key=result.peer_seconds.__getitem__)
        result.ratio = result.peer_seconds[result.best_peer] / result.seconds
    # A floor holds against the peers that it was set for, whatever else is installed.
    named = {*work.peers, *work.rivals, *work.recorded}
    times = [t for name, t in result.peer_seconds.items() if name.removesuffix(_RECORDED) in named]
    result.speed = {
        "peer": min(times) / result.seconds if times else None,
        "copy": result.nbytes / result.seconds / peaks.bytes_per_second,
        "TFLOP/s": result.flops / result.seconds / 1e12,
    }[result.floor_unit]
    if result.floor is not None and result.speed is not None:
        result.floor_met = result.speed >= result.floor
    if not result.host:
        compute = result.flops / peaks.flops_per_second / (2 if work.fp8 else 1)
        memory = result.nbytes / peaks.bytes_per_second
        result.bound = "compute" if compute > memory else "memory"
        result.roofline_share = max(compute, memory) / result.seconds


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
