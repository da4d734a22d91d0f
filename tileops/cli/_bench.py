"""Time each operator beside its peers on a GPU, and check its result."""

import argparse
import inspect
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from tileops import functional
from tileops.cli._common import (
    CommandError,
    add_backend_option,
    add_json_option,
    choose_backend,
    device_for,
    write_json,
)
from tileops_core import benchmark
from tileops_core.benchmark import Result
from tileops_core.dispatch import OPERATORS
from tileops_core.plugin import Backend
from tileops_core.provenance import provenance
from tileops_core.spec import Spec
from tileops_core.specs import SPECS
from tileops_core.timing import GRAPH_CLASSES

FORMAT_VERSION = 1
_FLOORS = {"peer": "{:.2f}", "copy": "{:.2f} copy", "TFLOP/s": "{:.0f} TFLOP/s"}
_ROW = "{:<46} {:>10} {:>24} {:<18} {:>13} {:>8}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend_option(parser)
    parser.add_argument(
        "--op", action="append", choices=functional.__all__, help="only this op; may be repeated"
    )
    parser.add_argument(
        "--workload", default="", metavar="TEXT", help="only workloads whose name contains TEXT"
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    backend = choose_backend(arguments.backend)
    specs = [SPECS[name] for name in dict.fromkeys(arguments.op or functional.__all__)]
    offered = benchmark.select_jobs(specs, backend.name)
    jobs = [job for job in offered if arguments.workload in job.workload.name]
    if not jobs:
        names = ", ".join(dict.fromkeys(repr(job.workload.name) for job in offered))
        raise CommandError(f"no workload's name contains {arguments.workload!r}; they are {names}")
    device = _gpu_for(backend)
    peaks = benchmark.measure_peaks(device)
    header = {"format": FORMAT_VERSION, **provenance(device), "backend": backend.name}
    header |= {"dtype": str(benchmark.DTYPE), "peaks": peaks._asdict()}
    print(
        f"{header['card']}: copy {peaks.bytes_per_second / 1e9:,.0f} GB/s, "
        f"matrix peak {peaks.flops_per_second / 1e12:,.0f} TFLOP/s"
    )
    print(_ROW.format("workload", "time", "× best peer", "floor", "rate", "roofline", "kernel"))
    results = []
    for job in jobs:
        results.append(benchmark.run_job(job, _function(job.spec), device, peaks))
        print(_format(results[-1]), flush=True)
        # After every row, so that a run which is cut short keeps what it has measured.
        write_json(arguments.json, {**header, "results": [asdict(result) for result in results]})
    floors = [result.floor_met for result in results if result.floor is not None]
    failures = sum(result.failure is not None for result in results)
    print(f"{floors.count(True)} of {len(floors)} floors met; {failures} of {len(results)} failed")
    return 1 if failures else 0


def _function(spec: Spec) -> Callable[..., Any]:
    """The op's public form, unless that bundles the tensors which a workload gives one by one."""
    function: Callable[..., Any] = getattr(functional, spec.name)
    if set(inspect.signature(function).parameters) <= set(spec.parameters):
        return function
    return lambda **arguments: OPERATORS[spec.name](*spec.split(arguments))[0]


def _gpu_for(backend: Backend) -> torch.device:
    device = device_for(backend)
    if device.type not in GRAPH_CLASSES:
        raise CommandError(
            f"the benchmark times graphs on a GPU or an NPU, and backend {backend.name!r} runs on "
            f"{device.type} here; `tileops info` says what the GPU backends lack"
        )
    return device


def _format(result: Result) -> str:
    name = f"{result.op} {result.workload}"
    if result.seconds is None:
        lines = [f"{name:<46} FAILED {result.failure}"]
    else:
        ratio = "-" if result.ratio is None else f"{result.ratio:.3f}× {result.best_peer}"
        verdict = {True: "met", False: "MISSED", None: "unknown"}[result.floor_met]
        floor = (
            "-"
            if result.floor is None
            else f"{_FLOORS[result.floor_unit].format(result.floor)} {verdict}"
        )
        share = "-" if result.roofline_share is None else f"{result.roofline_share:.0%}"
        time, kernels = f"{result.seconds * 1e6:,.1f} µs", ", ".join(result.kernels)
        lines = [_ROW.format(name, time, ratio, floor, _rate(result), share, kernels)]
    lines += [f"  peer {peer} failed: {why}" for peer, why in result.peer_failures.items()]
    return "\n".join(lines)


def _rate(result: Result) -> str:
    # A floor is read against the rate in its own unit, whatever the bound.
    bound = {"copy": "memory", "TFLOP/s": "compute"}.get(result.floor_unit, result.bound)
    if result.seconds and result.flops and bound == "compute":
        return f"{result.flops / result.seconds / 1e12:,.0f} TFLOP/s"
    if result.seconds and result.nbytes and bound == "memory":
        return f"{result.nbytes / result.seconds / 1e9:,.0f} GB/s"
    return "-"
