"""Compile and tune what serving a model needs, so that a server never does."""

import argparse
import time

from tileops import autotune, cache_info, use_backend
from tileops.cli._common import (
    add_backend_option,
    add_serving_options,
    check_token_counts,
    choose_backend,
    device_for,
    positive_int,
    printable,
    require_extra,
)
from tileops.serving._models import RANDOM_MODELS
from tileops_core.disk_cache import cache_dir, is_writable
from tileops_core.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help=f"a config.json, its folder, a Hugging Face name, or {', '.join(RANDOM_MODELS)}",
    )
    add_backend_option(parser)
    add_serving_options(parser)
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


def run(arguments: argparse.Namespace) -> int:
    limits = arguments.max_batch, arguments.max_tokens
    options = "--max-batch, --max-tokens and --page-size"
    check_token_counts(options, *limits, *(arguments.page_size or ()))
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
    dtype = _server.dtype_of(config, arguments.dtype)
    try:
        server = _server.Server(config, dtype, device_for(backend), arguments.page_size)
        calls = server.list_calls(_server.steps(*limits, in_between=True))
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
