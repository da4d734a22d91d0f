"""Show or clear the compiled kernels and the tunings."""

import argparse
import shutil
from pathlib import Path

from tileops.cli._common import CommandError, print_table
from tileops_core.disk_cache import cache_dir
from tileops_core.tuning import store

_KINDS = ("kernels", "tunings")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--only", choices=_KINDS, help="default: both")


def run(arguments: argparse.Namespace) -> int:
    print(cache_dir())
    for kind in [arguments.only] if arguments.only else _KINDS:
        # Every version's, and nothing else: the folder may hold a user's own files.
        folders = [f for f in cache_dir().glob(f"{kind}-v*") if f.name[len(kind) + 2 :].isdecimal()]
        entries = [entry for f in folders for entry in f.iterdir() if entry.name[:3] != "tmp"]
        summary = f"{len(entries)} {kind}, {sum(map(_size, folders)) / 2**20:.1f} MiB"
        if arguments.action == "clear":
            _remove(folders)
            summary = f"removed {summary}"
        print(summary)
    if arguments.action == "show" and arguments.only != "kernels":
        _show_tunings()
    return 0


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _remove(folders: list[Path]) -> None:
    try:
        for folder in folders:
            shutil.rmtree(folder)
    except OSError as error:
        raise CommandError(f"cannot clear the cache: {error}") from error


def _show_tunings() -> None:
    rows = []
    for path in sorted(store.user_tunings().folder.glob("*.json")):
        try:
            tuning = store.read(path)
        except (store.DamagedTuningError, OSError) as error:
            print(error)
            continue
        device, backend, _, kernel, call = tuning.problem
        choice = " ".join(f"{name}={value}" for name, value in (tuning.config or {}).items())
        rows.append((device, backend, kernel, choice or "default", call))
    if rows:
        print_table([("device", "backend", "kernel", "choice", "sizes up to"), *sorted(rows)])
