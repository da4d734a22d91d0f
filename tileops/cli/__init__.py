"""The `tileops` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

from tileops import BackendUnavailableError, UnsupportedError, __version__
from tileops.cli import _bench, _build, _cache, _check, _conformance, _demo, _info, _spec, _tune
from tileops.cli._common import printable
from tileops_core.errors import CommandError

__all__ = ["main"]

_COMMANDS = {
    "info": _info,
    "demo": _demo,
    "spec": _spec,
    "check": _check,
    "conformance": _conformance,
    "bench": _bench,
    "tune": _tune,
    "build": _build,
    "cache": _cache,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The status is 0 for success, 1 for a failed check and 2 for a refusal."""
    parser = argparse.ArgumentParser(prog="tileops", description="LLM operators in TileLang.")
    parser.add_argument("--version", action="version", version=f"tileops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(
            commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        )
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command].run(arguments)
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        return 1
    except (
        CommandError,
        BackendUnavailableError,
        UnsupportedError,
        torch.OutOfMemoryError,
    ) as error:
        print(printable(f"tileops {arguments.command}: {error}", keep="\n"), file=sys.stderr)
        return 2
