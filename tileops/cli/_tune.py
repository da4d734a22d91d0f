"""Compile and tune what serving a model needs, so that a server never does."""

import argparse
import time

import torch

from tileops import autotune, cache_info, use_backend
from tileops.cli._common import (
    add_backend_option,
    choose_backend,
    device_for,
    positive_int,
    printable,
    require_extra,
)
from tileops.serving._models import RANDOM_MODELS
from tileops_core.disk_cache import cache_dir, is_writable
from tileops_core.errors import CommandError

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_PAGE_SIZE = 16
_MOST_TOKENS = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"a config.json, its folder, a Hugging Face name, or {', '.join(RANDOM_MODELS)}",
    )
    add_backend_option(parser)
    parser.add_argument("--dtype", choices=_DTYPES, help="default: the model's, or else bfloat16")
    for option, default, meaning in (
        ("--max-batch", 64, "the most sequences in a step"),
        ("--max-tokens", 8192, "the most tokens in a step that is tuned"),
        ("--budget", 600, "the most seconds for one compilation"),
    ):
        parser.add_argument(
            option,
            type=positive_int,
            default=default,
            metavar="N",
            help=f"{meaning}; default: {default}",
        )
    parser.add_argument(
        "--page-size",
        type=positive_int,
        action="append",
        metavar="N",
        help=f"of the paged cache; may be repeated; default: {_PAGE_SIZE}",
    )


def run(arguments: argparse.Namespace) -> int:
    pages = arguments.page_size or [_PAGE_SIZE]
    limits = arguments.max_batch, arguments.max_tokens
    if max(*limits, *pages) > _MOST_TOKENS:
        raise CommandError(f"--max-batch, --max-tokens and --page-size go up to {_MOST_TOKENS:,}")
    require_extra("transformers", "hf")
    from tileops.serving import _server
    from tileops_core.tuning import ahead

    backend = choose_backend(arguments.backend)
    if backend.name == "reference":
        raise CommandError("'reference' has nothing to tune; `tileops info` lists the backends")
    if not is_writable():
        raise CommandError(f"cannot write in {cache_dir()}; set TILEOPS_CACHE_DIR to a folder")
    start, before = time.monotonic(), cache_info().tunings
    config = _server.read_config(arguments.model)
    dtype = _DTYPES.get(arguments.dtype or str(config.dtype).removeprefix("torch."), torch.bfloat16)
    try:
        server = _server.Server(config, dtype, device_for(backend), pages)
        calls = server.list_calls(*limits)
    except (RuntimeError, TypeError, ValueError) as error:  # No kernel has run yet.
        raise CommandError(f"cannot serve this model: {error}") from error
    failures = ahead.build_all(calls, backend.name, arguments.budget)
    with use_backend(backend.name), autotune(budget=arguments.budget):
        server.serve(_server.steps(*limits, in_between=False), "tuning")
    for failure in failures:
        print(printable(f"not compiled: {failure}", keep="\n"))
    print(
        f"{len(calls)} calls on {backend.name} in {time.monotonic() - start:.0f} s, "
        f"with {cache_info().tunings - before} new tunings; the cache is {cache_dir()}"
    )
    return 1 if failures else 0
