"""What the commands share."""

import argparse
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tileops.serving._models import MOST_TOKENS, PAGE_SIZE
from tileops_core.disk_cache import is_stream, write_output
from tileops_core.dispatch import find_operator
from tileops_core.errors import CommandError
from tileops_core.plan import Served
from tileops_core.plugin import Backend
from tileops_core.registry import registry
from tileops_core.selection import current_selection

# Control characters, those that reorder text, and those that XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: object, keep: str = "") -> str:
    """Text from a file, with an escape sequence for whatever a terminal would obey."""
    return _UNPRINTABLE.sub(lambda c: c[0] if c[0] in keep else ascii(c[0])[1:-1], str(text))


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


def add_serving_options(parser: argparse.ArgumentParser) -> None:
    dtypes = ("bfloat16", "float16")
    parser.add_argument("--dtype", choices=dtypes, help="default: the model's, or else bfloat16")
    parser.add_argument(
        "--page-size",
        type=positive_int,
        action="append",
        metavar="N",
        help=f"of the paged cache; may be repeated; default: {PAGE_SIZE}",
    )


def check_token_counts(options: str, *counts: int) -> None:
    if max(counts, default=0) > MOST_TOKENS:
        raise CommandError(f"{options} go up to {MOST_TOKENS:,}")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=output_file, metavar="FILE", help="also write the results")


def op_name(text: str) -> str:
    try:
        return find_operator(text).spec.name
    except ValueError as error:
        raise argparse.ArgumentTypeError(printable(error, keep="\n")) from error


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, got {text!r}")
    if int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"needs a number below {2**31:,}, got {text}")
    return int(text)


def output_file(text: str) -> Path:
    """Checked at the start, so that a typo cannot lose a long run's results."""
    path = Path(text)
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir() or not folder.is_dir():
        raise argparse.ArgumentTypeError(f"needs a file in a folder that exists, got {text!r}")
    if path.exists() and not os.access(path, os.W_OK):
        raise argparse.ArgumentTypeError(f"needs a file that it may write, got {text!r}")
    if not is_stream(path) and not os.access(folder, os.W_OK):
        raise argparse.ArgumentTypeError(f"needs a folder that it may write in, got {text!r}")
    return path


def same_file(a: Path | None, b: Path | None) -> bool:
    """Also through links, and before it exists."""
    if a is None or b is None:
        return False
    if a.exists() and b.exists():
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)


def write_file(path: Path, content: bytes) -> None:
    try:
        write_output(path, content)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error


def write_json(path: Path | None, content: Mapping[str, Any]) -> None:
    if path is not None:
        write_file(path, json.dumps(content, indent=1).encode() + b"\n")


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
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def served_rows(calls: Mapping[Served, int]) -> list[dict[str, Any]]:
    return [{**served._asdict(), "calls": count} for served, count in sorted(calls.items())]


def print_served(calls: Mapping[Served, int]) -> None:
    print_table([(*Served._fields, "calls"), *([*row.values()] for row in served_rows(calls))])
