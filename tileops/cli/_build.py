"""Compile kernels with no GPU, into a wheel that runs them with no compiler."""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tileops.cli._common import (
    add_serving_options,
    check_token_counts,
    printable,
    require_extra,
    write_file,
)
from tileops.serving._models import STANDARD_MODELS
from tileops_core.compiling.calls import call_text, read_call
from tileops_core.compiling.listing import cross_target, programs_of
from tileops_core.compiling.queue import QUEUE, Need
from tileops_core.disk_cache import cache_dir, is_writable
from tileops_core.dispatch import find_operator
from tileops_core.errors import CommandError
from tileops_core.plugin import Backend, Call
from tileops_core.routing import describe_call
from tileops_core.steps.steps import Program

_CPU = torch.device("cpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"as for tune; default, with no --call: {', '.join(STANDARD_MODELS)}",
    )
    parser.add_argument("--arch", required=True, help="such as sm_90")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="for the wheel")
    add_serving_options(parser)
    parser.add_argument("--no-training", action="store_true", help="only what inference needs")
    parser.add_argument(
        "--call",
        action="append",
        default=[],
        metavar="JSON",
        help="one more call, as the error for a missing program gives it; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    backend, target = cross_target(arguments.arch.strip().lower())
    check_token_counts("page sizes", *(arguments.page_size or ()))
    _prepare_folders(arguments.out)
    named = [*map(_call, arguments.call)]
    models = arguments.models or ([] if named else [*STANDARD_MODELS])
    programs = programs_for([*named, *_model_calls(models, arguments)], backend, target)
    for call in named:
        if not programs_of([call], backend, target):
            raise CommandError(f"no kernel of {backend.name!r} takes this {call.op} call")
    QUEUE.add(target, programs, Need.LIKELY)
    QUEUE.wait(target, programs)
    for program in programs:
        if failure := QUEUE.failures.get((target, program)):
            raise CommandError(f"cannot compile {program.name}: {failure}")
    made_for = [Path(model).absolute().name if Path(model).exists() else model for model in models]
    name, content = target.bundle(programs, ", ".join([*made_for, *(call.op for call in named)]))
    write_file(arguments.out / name, content)
    print(f"{len(programs)} programs, {len(content) / 2**20:.1f} MiB")
    print(printable(arguments.out / name))
    return 0


def programs_for(calls: list[Call], backend: Backend, target: Any) -> list[Program]:
    """Every configuration on the usual card, and the default on each other."""
    distinct = [*{call_text(call): call for call in calls}.values()]
    found = programs_of(distinct, backend, target)
    for card in target.alike():
        found += programs_of(distinct, backend, card, configs=1)
    return [*dict.fromkeys(found)]


def _prepare_folders(out: Path) -> None:
    """Before any work, which a typo would lose."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CommandError(f"cannot make the folder {out}: {error.strerror}") from error
    if not os.access(out, os.W_OK):
        raise CommandError(f"cannot write in {out}")
    if not is_writable():
        raise CommandError(f"cannot write in {cache_dir()}; set TILEOPS_CACHE_DIR to a folder")


def _call(text: str) -> Call:
    try:
        written, arguments = read_call(text)
        spec = find_operator(written.op).spec
        if unknown := arguments.keys() - spec.parameters.keys():
            raise ValueError(f"{spec.name} has no argument {min(unknown)}")
        call = describe_call(spec, *spec.split(arguments))
    except (ValueError, TypeError, RuntimeError) as error:
        raise CommandError(f"cannot use this --call: {error}") from error
    return replace(call, device=_CPU, deterministic=call.deterministic or written.deterministic)


def _model_calls(models: list[str], arguments: argparse.Namespace) -> Iterator[Call]:
    if not models:
        return
    require_extra("transformers", "hf")
    from tileops.serving import _bundled, _server

    for config in [*map(_server.read_config, models)]:
        dtype = _server.dtype_of(config, arguments.dtype)
        try:
            yield from _bundled.serving_calls(config, dtype, arguments.page_size)
            yield from _bundled.batching_calls(config, dtype)
            if not arguments.no_training:
                yield from _bundled.training_calls(config, dtype)
        except (RuntimeError, TypeError, ValueError) as error:
            raise CommandError(f"cannot serve this model: {error}") from error
