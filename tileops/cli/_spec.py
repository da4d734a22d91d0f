"""Print all that a kernel's author needs to know of an op."""

import argparse
import inspect
import json
import textwrap
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import Tensor

from tileops.cli._common import op_name, print_table
from tileops_core.costs import Cost, costs
from tileops_core.spec import Spec
from tileops_core.specs import SPECS

# From NVIDIA's data sheet for the H100 SXM: dense 16-bit products, and memory.
_CARD: dict[str, Any] = {"name": "H100", "flops_per_second": 989e12, "bytes_per_second": 3.35e12}
_SECTIONS = {
    "rules": ("infer", "bounds", "check_values"),
    "reference": ("reference",),
    "gradients": ("gradients",),
    "cost": ("flops", "input_bytes"),
}
_MEMBERS = {name for members in _SECTIONS.values() for name in members}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", type=op_name, metavar="OP", help="a backward op or a plugin's too")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(arguments: argparse.Namespace) -> int:
    found = _describe(SPECS[arguments.op])
    if arguments.json:
        print(json.dumps(found, indent=1))
        return 0
    print(f"{found['signature']}\n\n{found['description']}")
    for section in _SECTIONS:
        if found[section]:
            print(f"\n## {section.capitalize()}\n\n" + "\n".join(found[section]), end="")
    if found["workloads"]:
        print(f"\n## Workloads, and the least time by the {_CARD['name']}'s data sheet\n")
        print_table(
            [("workload", "GFLOP", "MB", "bound", "µs", "call"), *map(_row, found["workloads"])]
        )
    return 0


def _describe(spec: Spec) -> dict[str, Any]:
    signature = str(inspect.Signature(list(spec.parameters.values()))).replace(
        "torch.Tensor", "Tensor"
    )
    results = ", ".join(spec.outputs) or f"None, and changes {', '.join(spec.mutates)}"
    seen: set[object] = set()
    return {
        "op": spec.name,
        "signature": f"{spec.name}{signature} -> {results}",
        "description": inspect.getdoc(spec),
        "tensors": spec.tensor_names,
        "options": spec.option_names,
        "outputs": spec.outputs,
        "mutates": spec.mutates,
        **{
            section: [text for name in members for text in _sources(spec, _own(spec, name), seen)]
            for section, members in _SECTIONS.items()
        },
        "card": _CARD,
        "workloads": [_workload(cost) for cost in costs(spec)],
    }


def _own(spec: Spec, name: str) -> Any:
    """The member, unless it is the one that every spec has."""
    member = getattr(type(spec), name, None)
    return None if member is getattr(Spec, name, None) else member


def _sources(spec: Spec, item: Any, seen: set[object]) -> Iterator[str]:
    """A function's or a class's, and then those of the spec's helpers that it names."""
    if not (inspect.isfunction(item) or inspect.isclass(item)) or item in seen:
        return
    packages = {
        kind.__module__.rpartition(".")[0] or kind.__module__ for kind in type(spec).__mro__
    }
    home = item.__module__.rpartition(".")[0] or item.__module__
    if home not in packages - {"tileops_core", "builtins"}:
        return
    seen.add(item)
    yield (text := textwrap.dedent(inspect.getsource(item)))
    names = _names(compile(text, "<spec>", "exec"))
    scope = vars(inspect.getmodule(item))
    spaces = [scope, *(vars(scope[n]) for n in names if inspect.ismodule(scope.get(n)))]
    for name in names:
        for used in (*(space.get(name) for space in spaces), _own(spec, name)):
            if name not in _MEMBERS:
                yield from _sources(spec, used, seen)


def _names(code: CodeType) -> list[str]:
    inner = (
        name for const in code.co_consts if isinstance(const, CodeType) for name in _names(const)
    )
    return [*dict.fromkeys([*code.co_names, *inner])]


def _workload(cost: Cost) -> dict[str, Any]:
    flops, nbytes = cost.roofline
    compute = flops / _CARD["flops_per_second"] / (2 if cost.workload.fp8 else 1)
    memory = nbytes / _CARD["bytes_per_second"]
    given = {name: x for name, x in cost.arguments.items() if x is not None}
    return {
        "name": cost.name,
        "arguments": {name: _argument(value) for name, value in given.items()},
        "flops": flops,
        "bytes": nbytes,
        "bound": "compute" if compute > memory else "memory",
        "least_seconds": max(compute, memory),
        "floor": cost.workload.floor,
        "floor_unit": cost.workload.floor_unit,
    }


def _argument(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return repr(value)


def _row(work: dict[str, Any]) -> tuple[str, ...]:
    call = ", ".join(f"{name}={value}" for name, value in work["arguments"].items())
    sizes = f"{work['flops'] / 1e9:,.2f}", f"{work['bytes'] / 1e6:,.1f}"
    return work["name"], *sizes, work["bound"], f"{work['least_seconds'] * 1e6:,.1f}", call
