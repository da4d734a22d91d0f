"""Check a backend against every operator's spec."""

import argparse

from tileops.cli._common import (
    add_backend_option,
    add_json_option,
    choose_backend,
    op_name,
    require_extra,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend_option(parser)
    parser.add_argument(
        "--op", action="append", type=op_name, default=[], help="only this op; may be repeated"
    )
    add_json_option(parser)
    parser.add_argument("pytest_args", nargs="*", metavar="-- PYTEST_ARG", help="passed to pytest")


def run(arguments: argparse.Namespace) -> int:
    for package in ("pytest", "hypothesis"):
        require_extra(package, "conformance")
    import tileops_conformance

    backend = choose_backend(arguments.backend).name
    return tileops_conformance.main(backend, arguments.op, arguments.json, arguments.pytest_args)
