"""Judge the kernel that a file defines by its op's spec: right, compiled and fast."""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tileops.cli._common import (
    add_json_option,
    choose_backend,
    device_for,
    op_name,
    positive_int,
    print_table,
    printable,
    require_extra,
    same_file,
    write_json,
)
from tileops_core.benchmark import Result
from tileops_core.compiling.listing import cross_target
from tileops_core.errors import CommandError
from tileops_core.plugin import Backend
from tileops_core.provenance import provenance
from tileops_core.reference import REFERENCE
from tileops_core.registry import registry

if TYPE_CHECKING:
    from tileops_conformance.check.verdict import Speed, Verdict

_REASONS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", type=op_name, metavar="OP", help="a backward op or a plugin's too")
    parser.add_argument("file", type=Path, metavar="FILE.py", help="it defines `kernel`")
    parser.add_argument(
        "--backend", metavar="NAME", help="default: the best device present, or the interpreter"
    )
    parser.add_argument("--arch", type=str.lower, help="also compile for this, such as sm_90")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument(
        "--calls", type=positive_int, default=100, metavar="N", help="how many to generate"
    )
    parser.add_argument(
        "--timeout", type=positive_int, default=300, metavar="SECONDS", help="for each call"
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    require_extra("hypothesis", "conformance")
    from tileops_conformance.check import worker
    from tileops_conformance.check.verdict import Request

    if not arguments.file.is_file():
        raise CommandError(f"there is no file {arguments.file}")
    if same_file(arguments.file, arguments.json):
        raise CommandError(f"--json would overwrite {arguments.file}, which is the kernel")
    if arguments.arch is not None:
        cross_target(arguments.arch)
    backend = _backend(arguments.backend)
    asked = {name: getattr(arguments, name) for name in Request._fields}
    asked["backend"] = backend.name
    verdict = worker.check(Request(**asked), arguments.timeout)
    print(printable(f"{arguments.op} from {arguments.file}, on {backend.name}"))
    _show(verdict, arguments.arch)
    print("passed" if verdict.passed else "FAILED")
    header = {"format": 1, **asked, "file": str(arguments.file), **provenance(device_for(backend))}
    write_json(arguments.json, {**header, "passed": verdict.passed, **asdict(verdict)})
    return 0 if verdict.passed else 1


def _backend(name: str | None) -> Backend:
    chosen, interpreter = choose_backend(name), registry().backends.get("interpreter")
    if name is None and chosen is REFERENCE and interpreter and not registry().reason(interpreter):
        return interpreter
    return chosen


def _show(verdict: "Verdict", arch: str | None) -> None:
    counts = f"{verdict.served} calls were right, and {sum(verdict.declined.values())} declined"
    print(f"Right: {'yes' if verdict.right else 'no'}; {counts}")
    for reason in sorted(verdict.declined, key=lambda r: -verdict.declined[r])[:_REASONS_SHOWN]:
        print(printable(f"  declined {verdict.declined[reason]}: {reason}"))
    if verdict.failure:
        print(printable(str(verdict.failure), keep="\n"))
    elif verdict.functions:
        print(f"Compiled{f' for {arch}' if arch else ''}:")
        rows: list[list[object]] = [["  function", "registers", "spilled bytes", "shared bytes"]]
        for f in verdict.functions:
            figures = f.registers, f.spilled_bytes, f.shared_bytes
            rows.append([f"  {f.name}", *("unknown" if x is None else x for x in figures)])
        print_table(rows)
        for remark in (remark for function in verdict.functions for remark in function.remarks):
            print(printable(f"  {remark}"))
    else:
        print("Compiled: no figures; a tile kernel has them with --arch, or on a GPU")
    if verdict.speeds:
        print("Speed, as a share of the roofline:")
        print_table([("  workload", "kernel", "shipped", "floor"), *map(_row, verdict.speeds)])
    if verdict.speed_not_judged:
        print(f"Speed: not judged; {verdict.speed_not_judged}")


def _row(speed: "Speed") -> tuple[str, ...]:
    ours, shipped = speed.kernel, speed.shipped
    if ours is None or shipped is None:
        return f"  {speed.workload}", f"declined: {speed.declined}", "", ""
    floor = {None: "", True: "met", False: f"missed: {ours.speed or 0:.3g} of {ours.floor}"}
    return f"  {speed.workload}", _share(ours), _share(shipped), floor[ours.floor_met]


def _share(result: Result) -> str:
    if result.seconds is None:
        return printable(str(result.failure).splitlines()[0])
    return f"{result.roofline_share:.0%} ({result.seconds * 1e6:,.1f} µs)"
