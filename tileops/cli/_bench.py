"""Time each operator beside its peers, and check its result."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from tileops import functional
from tileops._get_op import workload_function
from tileops.cli import _bench_profile
from tileops.cli._bench_families import Family, families, grid_of
from tileops.cli._bench_results import Run, in_floor_unit, rate, read_run
from tileops.cli._common import (
    add_backend_option,
    add_json_option,
    choose_backend,
    device_for,
    op_name,
    output_file,
    printable,
    require_extra,
    same_file,
    write_json,
)
from tileops_core import benchmark
from tileops_core.benchmark import Job, Result
from tileops_core.dispatch import all_operators
from tileops_core.errors import CommandError
from tileops_core.plugin import Backend
from tileops_core.provenance import provenance
from tileops_core.reference import REFERENCE
from tileops_core.specs import OWN_OPS, SPECS
from tileops_core.specs.grid_cases import GRIDS

_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_PLOTTED = 2000
_ROW = "{:<46} {:>10} {:>24} {:<18} {:>13} {:>8}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    add_backend_option(source)
    source.add_argument(
        "--from", dest="stored", type=Path, metavar="FILE", help="show a --json file; run nothing"
    )
    parser.add_argument("--op", action="append", type=op_name, help="only this op; may be repeated")
    parser.add_argument(
        "--workload", default="", metavar="TEXT", help="only workloads whose name contains TEXT"
    )
    parser.add_argument(
        "--shapes",
        action="store_true",
        help="time the products at the shapes of real models, in place of the ops' own workloads",
    )
    add_json_option(parser)
    parser.add_argument(
        "--plot",
        type=_chart_file,
        metavar="FILE",
        help=f"also draw the roofline and the ratios to the peers ({', '.join(_CHART_SUFFIXES)})",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="time nothing; show the source, registers, spills and shared memory of the kernels "
        "for one --op's first workload",
    )


def _chart_file(text: str) -> Path:
    if Path(text).suffix.lower() not in _CHART_SUFFIXES:
        raise argparse.ArgumentTypeError(
            f"needs a name that ends in {' or '.join(_CHART_SUFFIXES)}, got {text!r}"
        )
    return output_file(text)


def run(arguments: argparse.Namespace) -> int:
    if arguments.profile:
        return _profile(arguments)
    for other, option in ((arguments.stored, "--from"), (arguments.json, "--json")):
        if same_file(arguments.plot, other):
            raise CommandError(f"--plot would overwrite {other}, which is the file of {option}")
    if arguments.plot:
        require_extra("matplotlib", "plot")
        from tileops.cli import _charts
    done, results = _stored(arguments) if arguments.stored else _measured(arguments)
    print(printable(done.describe()))
    print(_ROW.format("workload", "time", "× best peer", "floor", "rate", "roofline", "kernel"))
    for result in results:
        done.results.append(result)
        print(_format(result), flush=True)
        if not arguments.stored:  # A run that is cut short keeps what it has measured.
            write_json(arguments.json, done.document())
    if arguments.stored and arguments.json and not same_file(arguments.stored, arguments.json):
        write_json(arguments.json, done.document())
    for family in families(done.results):
        print(printable(_summarise(family)))
    floors = [result.floor_met for result in done.results if result.floor is not None]
    failures, rows = sum(result.failure is not None for result in done.results), len(done.results)
    print(f"{floors.count(True)} of {len(floors)} floors met; {failures} of {rows} failed")
    if arguments.plot:
        _charts.save(arguments.plot, _charts.charts_of(done))
    return 1 if failures else 0


def _profile(arguments: argparse.Namespace) -> int:
    if len(set(arguments.op or ())) != 1:
        raise CommandError("--profile needs exactly one --op")
    if arguments.stored or arguments.json or arguments.plot:
        raise CommandError("--profile times nothing, so it takes no --from, --json or --plot")
    backend = choose_backend(arguments.backend)
    _bench_profile.show(_jobs(arguments, backend)[0], device_for(backend))
    return 0


def _measured(arguments: argparse.Namespace) -> tuple[Run, Iterator[Result]]:
    """A run with no results yet, and those results, each measured as it is asked for."""
    backend = choose_backend(arguments.backend)
    jobs, device = _jobs(arguments, backend), _timed_device(arguments, backend)
    peaks = benchmark.measure_peaks(device)
    header = {**provenance(device), "backend": backend.name, "dtype": str(benchmark.DTYPE)}
    results = (benchmark.run_job(job, workload_function(job.spec), device, peaks) for job in jobs)
    return Run(header, peaks, []), results


def _stored(arguments: argparse.Namespace) -> tuple[Run, Iterator[Result]]:
    stored = read_run(arguments.stored)
    offered = [row for row in stored.results if not arguments.op or row.op in arguments.op]
    offered = [row for row in offered if grid_of(row) or not arguments.shapes]
    if not offered:
        ops = " or ".join(arguments.op or ["any op"])
        raise CommandError(
            f"{arguments.stored} holds no result for {ops}{' from --shapes' * arguments.shapes}"
        )
    _require_match(arguments.workload, (row.workload for row in offered))
    results = [row for row in offered if arguments.workload in row.workload]
    if same_file(arguments.stored, arguments.json) and len(results) < len(stored.results):
        raise CommandError(
            f"--json would cut {arguments.stored} from {len(stored.results)} results to "
            f"{len(results)}; give it another file"
        )
    if arguments.plot and len(results) > _MAX_PLOTTED:
        raise CommandError(
            f"--plot draws up to {_MAX_PLOTTED:,} results, got {len(results):,}; "
            "choose some with --op or --workload"
        )
    return Run(stored.header, stored.peaks, []), iter(results)


def _jobs(arguments: argparse.Namespace, backend: Backend) -> list[Job]:
    offered = (_grid_jobs if arguments.shapes else _own_jobs)(arguments, backend)
    _require_match(arguments.workload, (job.workload.name for job in offered))
    return [job for job in offered if arguments.workload in job.workload.name]


def _grid_jobs(arguments: argparse.Namespace, backend: Backend) -> list[Job]:
    ops = dict.fromkeys(grid.op for grid in GRIDS)
    if others := [op for op in arguments.op or () if op not in ops]:
        raise CommandError(f"--shapes has none for {others[0]}; its ops are {', '.join(ops)}")
    grids = [grid for grid in GRIDS if grid.op in (arguments.op or ops)]
    return [Job(SPECS[grid.op], work, backend.name) for grid in grids for work in grid.workloads()]


def _own_jobs(arguments: argparse.Namespace, backend: Backend) -> list[Job]:
    of_plugins = [name for name in all_operators() if name not in OWN_OPS]
    specs = [SPECS[name] for name in dict.fromkeys(arguments.op or functional.__all__ + of_plugins)]
    for spec in specs if arguments.op else ():
        if not list(spec.workloads()):
            raise CommandError(
                f"{spec.name} has no workloads; a backward pass is among its forward's"
            )
    return benchmark.select_jobs(specs, backend.name)


def _require_match(text: str, workloads: Iterable[str]) -> None:
    names = dict.fromkeys(workloads)
    if not any(text in name for name in names):
        listed = ", ".join(map(repr, names))
        raise CommandError(f"no workload's name contains {text!r}; they are {listed}")


def _timed_device(arguments: argparse.Namespace, backend: Backend) -> torch.device:
    device = device_for(backend)
    if backend.simulated:
        raise CommandError(f"backend {backend.name!r} is a simulator, whose times mean nothing")
    if device.type == "cpu" and backend is REFERENCE and arguments.backend is None:
        raise CommandError(
            "no backend runs on an accelerator here, and `tileops info` says what they lack; "
            "to time one on the CPU, name it with --backend"
        )
    return device


def _summarise(family: Family) -> str:
    worst, name = family.worst, f"{family.name}, {len(family.results)} workloads"
    average = "-" if family.average is None else f"{family.average:.3f}×"
    least = "FAILED" if worst.ratio is None else f"{worst.ratio:.3f}×"
    verdict = {True: "; floors met", False: "; floors MISSED", None: ""}[family.floors_met]
    return f"{name}: average {average}, worst {least} ({worst.op} {worst.workload}){verdict}"


def _format(result: Result) -> str:
    name = f"{result.op} {result.workload}"
    if result.seconds is None:
        lines = [f"{name:<46} FAILED {result.failure}"]
    else:
        ratio = "-" if result.ratio is None else f"{result.ratio:.3f}× {result.best_peer}"
        verdict = {True: "met", False: "MISSED", None: "unknown"}[result.floor_met]
        floor = "-" if result.floor is None else f"{in_floor_unit(result, result.floor)} {verdict}"
        share = "-" if result.roofline_share is None else f"{result.roofline_share:.0%}"
        time, kernels = f"{result.seconds * 1e6:,.1f} µs", ", ".join(result.kernels)
        lines = [_ROW.format(name, time, ratio, floor, rate(result) or "-", share, kernels)]
    lines += [f"  peer {peer} failed: {why}" for peer, why in result.peer_failures.items()]
    return "\n".join(map(printable, lines))
