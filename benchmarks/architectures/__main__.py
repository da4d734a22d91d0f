"""Compare every causal architecture in transformers, patched and loaded by name, with stock.

The status is 1 if any crashes or differs.
"""

import argparse
import json
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.report.models import FORMAT_VERSION, faults
from tileops_core.disk_cache import write_output
from tileops_core.provenance import commit
from tileops_core.registry import registry

from .checks import CHECKS, compare

RESULTS = Path(__file__).resolve().parents[1] / "results"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL_TYPE", help="by default, all")
    parser.add_argument("--backend", default="reference")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--json", type=Path, help="by default, in benchmarks/results if all ran")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        parser.error(f"no causal architecture is called {', '.join(sorted(unknown))}")
    names = arguments.models or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    backend = registry().require(arguments.backend)
    version = ".".join(transformers.__version__.split(".")[:2])
    document = {
        "format_version": FORMAT_VERSION,
        "backend": backend.name,
        "transformers": transformers.__version__,
        "torch": torch.__version__,
        "commit": commit(),
        "models": sweep(names, backend.name, backend.device_type or "cpu", arguments.jobs),
    }
    whole = RESULTS / f"architectures-{backend.name}-transformers-{version}.json"
    if path := arguments.json or (None if arguments.models else whole):
        text = json.dumps(document, indent=1)
        text = re.sub(r"\n {3,}|\n  (?=[]}])", " ", text) + "\n"  # A line for each model.
        write_output(path, text.encode())
        print("wrote", path)
    rows: Any = document["models"]
    failed = [name for name, row in rows.items() if faults(row)]
    print(f"{len(failed)} of {len(rows)} crash or differ", *failed)
    return bool(failed)


def sweep(names: list[str], backend: str, device: str, jobs: int) -> dict[str, Any]:
    rows = {}
    context = multiprocessing.get_context("spawn")
    quiet = transformers.logging.set_verbosity_error
    with ProcessPoolExecutor(jobs, context, initializer=quiet) as pool:
        for name, job in [(name, pool.submit(compare, name, backend, device)) for name in names]:
            try:
                rows[name] = job.result()
            except BrokenProcessPool:
                rows[name] = {"lost": "a process died before this one was done"}
            print(f"{name}: {_summary(rows[name])}", flush=True)
    return rows


def _summary(row: dict[str, Any]) -> str:
    if "not_built" in row:
        return f"not built: {row['not_built']}"
    fails = row.get("stock_fails", {})
    stock = [f"stock fails: {why}" for why in dict.fromkeys(fails.values())]
    if len(fails) == len(CHECKS):
        return "\n  ".join(["not compared", *stock])
    return "\n  ".join(["FAILED" if faults(row) else "no difference", *faults(row), *stock])


if __name__ == "__main__":
    sys.exit(main())
