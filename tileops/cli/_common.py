"""What the commands share."""

import argparse
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tileops_core.plan import Served
from tileops_core.plugin import Backend
from tileops_core.registry import registry
from tileops_core.selection import current_selection


class CommandError(Exception):
    """A refusal, which is printed without a traceback."""


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise CommandError(
            f"this needs {module}, from the {extra!r} extra; "
            f'run pip install ".[{extra}]" in a TileOPs checkout'
        )


def add_backend_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--backend", metavar="NAME", help="default: $TILEOPS_BACKEND, or the best one present"
    )


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also write the results")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, got {text!r}")
    return int(text)


def output_file(text: str) -> Path:
    """Checked at the start, so that a typo cannot lose a long run's results."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"needs a file in a folder that exists, got {text!r}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"needs a file that it may write, got {text!r}")
    return path


def write_json(path: Path | None, content: Mapping[str, Any]) -> None:
    if path is not None:
        path.write_text(json.dumps(content, indent=1) + "\n")


def choose_backend(name: str | None) -> Backend:
    """The named backend; for `auto`, an accelerator's if one can run, or else the reference."""
    name = name or current_selection()[0]
    backends = registry()
    try:
        if name.strip().lower() != "auto":
            return backends.require(name)
        for backend in backends.backends.values():
            on_accelerator = backend.device_type not in (None, "cpu")
            if on_accelerator and backend.auto and backend.kernels and not backends.reason(backend):
                return backends.automatic(str(backend.device_type))
        return backends.automatic("cpu")
    except ValueError as error:
        raise CommandError(error) from error


def device_for(backend: Backend) -> torch.device:
    return torch.device(backend.device_type or ("cuda" if torch.cuda.is_available() else "cpu"))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def served_rows(calls: Mapping[Served, int]) -> list[dict[str, Any]]:
    return [{**served._asdict(), "calls": count} for served, count in sorted(calls.items())]


def print_served(calls: Mapping[Served, int]) -> None:
    print_table([(*Served._fields, "calls"), *([*row.values()] for row in served_rows(calls))])
