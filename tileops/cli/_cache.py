"""Show or clear the compiled kernels and the tunings."""

import argparse
import re
from contextlib import suppress
from pathlib import Path

from tileops.cli._common import print_table, printable
from tileops_core.disk_cache import (
    DIGEST,
    LINK_SUFFIX,
    LOCK_SUFFIX,
    PARTIAL,
    cache_dir,
    kernels_dir,
)
from tileops_core.errors import CommandError
from tileops_core.tuning import store

_KINDS = ("kernels", "tunings")
_TEMPORARY = re.compile(r"tmp\w{8}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--only", choices=_KINDS, help="default: both")


def run(arguments: argparse.Namespace) -> int:
    print(printable(cache_dir()))
    try:
        for kind in [arguments.only] if arguments.only else _KINDS:
            print(_handle(kind, clear=arguments.action == "clear"))
        if arguments.action == "show" and arguments.only != "kernels":
            _show_tunings()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CommandError(f"cannot {arguments.action} the cache: {error}") from error
    return 0


def _handle(kind: str, clear: bool) -> str:
    """Goes by the names that we give, since any of the folders may hold a user's own files."""
    if kind == "kernels":
        entries = _subfolders(kernels_dir(), DIGEST)
        files = [f for e in entries for f in e.iterdir() if DIGEST.match(f.name) and f.is_file()]
        built = {file.parent for file in files if file.suffix not in (LINK_SUFFIX, LOCK_SUFFIX)}
        folders, count = [*entries, kernels_dir()], len(built)
    else:
        files = _tunings()
        folders, count = [store.user_tunings().folder], len(files)
    temporary = [found for folder in folders for found in _subfolders(folder, _TEMPORARY)]
    files += [folder / PARTIAL for folder in temporary if (folder / PARTIAL).is_file()]
    summary = f"{count} {kind}, {sum(file.stat().st_size for file in files) / 2**20:.1f} MiB"
    if not clear:
        return summary
    for file in files:
        file.unlink(missing_ok=True)
    for folder in (*temporary, *folders):
        with suppress(OSError):  # It holds something else, or is a link.
            folder.rmdir()
    return f"removed {summary}"


def _subfolders(parent: Path, name: re.Pattern[str]) -> list[Path]:
    named = (path for path in parent.glob("*") if name.fullmatch(path.name))
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def _tunings() -> list[Path]:
    files = store.user_tunings().folder.glob("*.json")
    return sorted(file for file in files if DIGEST.fullmatch(file.stem) and file.is_file())


def _show_tunings() -> None:
    rows = []
    for path in _tunings():
        try:
            tuning = store.read(path)
        except (store.DamagedTuningError, OSError) as error:
            print(printable(error))
            continue
        device, backend, _, kernel, call = tuning.problem
        choice = " ".join(f"{name}={value}" for name, value in (tuning.config or {}).items())
        rows.append((device, backend, kernel, choice or "default", call))
    if rows:
        print_table([("device", "backend", "kernel", "choice", "sizes up to"), *sorted(rows)])
