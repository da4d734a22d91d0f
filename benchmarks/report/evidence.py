"""Digests of test runs: a line for each op, where the run's own file has thousands."""

import json
import re
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tileops import functional
from tileops_conformance.report import FORMAT_VERSION as CONFORMANCE_VERSION
from tileops_core.disk_cache import write_output
from tileops_core.errors import CommandError

FORMAT_VERSION = 1
CONFORMANCE, COMPILED = "*conformance*.json", "*compiled*.json"
_ASPECTS = {"test_gradients": "backward", "test_torch_compile": "fullgraph"}


def read_digests(folder: Path, pattern: str) -> list[dict[str, Any]]:
    """In the order of their names."""
    paths = sorted(folder.glob(pattern), key=lambda path: path.stem)
    digests = [*map(read_json, paths)]
    for path, found in zip(paths, digests, strict=True):
        if found.get("digest_format") != FORMAT_VERSION:
            raise CommandError(f"{path} is no digest of format {FORMAT_VERSION}; run make report")
    return digests


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise CommandError(f"{path} is not a JSON object: {error}") from error


def undigested(folder: Path) -> Iterator[Path]:
    return (p for p in sorted(folder.glob(CONFORMANCE)) if "digest_format" not in read_json(p))


def digest(path: Path, folder: Path) -> Path:
    """Write the digest of a run's file into the folder, under the same name."""
    target = folder / f"{path.stem}.json"
    pattern, summarise = (COMPILED, _compiled) if path.suffix == ".xml" else (CONFORMANCE, _suite)
    if not target.match(pattern):
        raise CommandError(f"{path} needs a name like {Path(pattern).stem}{path.suffix}")
    document = json.dumps({"digest_format": FORMAT_VERSION, **summarise(path)}, indent=1)
    text = re.sub(r"\n {3,}|\n  (?=[]}])", " ", document) + "\n"  # Two levels of lines.
    write_output(target, text.encode())
    return target


def _suite(path: Path) -> dict[str, Any]:
    run = read_json(path)
    if run.get("format_version") != CONFORMANCE_VERSION:
        raise CommandError(f"{path} is not from `tileops conformance --json`, or is a later format")
    results = {result["test"]: result for result in run["results"]}
    # The run's file lacks the tests that were deselected, or never reached.
    left_out = _suite_tests(run["backend"] == "reference") - results.keys()
    counts: defaultdict[str, defaultdict[str, Counter[str]]]
    counts = defaultdict(lambda: defaultdict(Counter))
    steps: dict[tuple[str, str], str] = {}
    for test in sorted({*results, *left_out}):
        check, _, case = test.partition("[")
        op, aspect = case.rstrip("]").partition("-")[0], _ASPECTS.get(check, "forward")
        result = results.get(test, {"outcome": "left_out", "kernels": []})
        served = {kernel.partition(":")[0] for kernel in result["kernels"]}
        counts[op][aspect][result["outcome"]] += 1
        if result["outcome"] == "passed" and op in served:
            counts[op][aspect]["on_a_kernel"] += 1
        if check in ("test_gradients", "test_values"):  # In this order, so forward prevails.
            steps |= {(op, step): aspect for step in sorted(served - {*functional.__all__})}
    # A private op's own tests count for the public ones that use it.
    for (op, step), aspect in steps.items():
        if op in functional.__all__:
            counts[op][aspect] += sum(counts[step].values(), Counter())
    return {
        **{key: run[key] for key in ("backend", "device", "versions", "commit")},
        # Of the tests that ran. A file with no `passed` meant that by `conforms`.
        "conforms": run.get("passed", run["conforms"]),
        "counts": run["counts"] | {"left_out": len(left_out)},
        "failures": [test for test, result in results.items() if result["outcome"] == "failed"],
        "ops": {op: counts[op] for op in functional.__all__ if op in run["ops"]},
    }


@cache
def _suite_tests(on_reference: bool) -> set[str]:
    """Every backend has the same tests, but for the reference's wider dtypes."""
    backend = "reference" if on_reference else "interpreter"
    command = ["-m", "tileops", "conformance", "--backend", backend, "--", "--collect-only", "-q"]
    listed = subprocess.check_output([sys.executable, *command], text=True)
    return set(re.findall(r"::(test_.*\])$", listed, re.MULTILINE))


def _compiled(path: Path) -> dict[str, Any]:
    """From the properties that the `note_compilation` fixture records."""
    try:
        cases = list(ElementTree.parse(path).iter("testcase"))
    except ElementTree.ParseError as error:
        raise CommandError(f"{path} is not from pytest's --junitxml: {error}") from error
    builds: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    commit = None
    for case in cases:
        noted = {item.attrib["name"]: item.attrib["value"] for item in case.iter("property")}
        tags = {child.tag for child in case}
        if "chip" in noted and "skipped" not in tags:
            outcome = "failed" if tags & {"failure", "error"} else "passed"
            builds[noted["backend"], noted["chip"], noted["op"]][outcome] += 1
            commit = noted["commit"]
    rows = [
        {"backend": backend, "chip": chip, "op": op, **counts}
        for (backend, chip, op), counts in sorted(builds.items())
    ]
    return {"commit": commit, "builds": rows}
