"""Compiled kernels on disk, shared safely between processes."""

import hashlib
import os
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

FORMAT_VERSION = 1

Loaded = TypeVar("Loaded")
_events: Counter[str] = Counter()
# Compilers keep global state, so one thread builds at a time.
_building = threading.RLock()


class CacheInfo(NamedTuple):
    compiles: int
    disk_hits: int
    tunings: int


def cache_info() -> CacheInfo:
    """How many kernels this process has compiled, loaded from disk and tuned."""
    return CacheInfo(*(_events[name] for name in CacheInfo._fields))


def cache_dir() -> Path:
    """`$TILEOPS_CACHE_DIR`, or else `tileops` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tileops")
    return Path(os.environ.get("TILEOPS_CACHE_DIR") or default).expanduser().absolute()


def cached_build(
    key: str, suffix: str, build: Callable[[Path], object], load: Callable[[Path], Loaded]
) -> Loaded:
    """Load the file cached under `key`; `build(path)` writes it if it is missing or damaged.

    The key must hold everything that decides the file's content. `load` must be done with the
    path when it returns.
    """
    entry = cache_dir() / f"kernels-v{FORMAT_VERSION}" / _digest(key.encode())
    with _building:
        if path := _find_intact(entry, suffix):
            _events["disk_hits"] += 1
            return load(path)
        with tempfile.TemporaryDirectory(prefix="tileops-") as scratch:
            built = Path(scratch, entry.name + suffix)
            build(built)
            _events["compiles"] += 1
            _store(entry, suffix, built.read_bytes())
            return load(built)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _find_intact(entry: Path, suffix: str) -> Path | None:
    # A file is named for its content: loading a truncated library would crash the process.
    try:
        return next(
            (p for p in entry.iterdir() if p.name == _digest(p.read_bytes()) + suffix), None
        )
    except OSError:
        return None


def _store(entry: Path, suffix: str, content: bytes) -> None:
    try:
        entry.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            partial = Path(scratch, "partial")
            partial.write_bytes(content)
            partial.replace(entry / (_digest(content) + suffix))
    except OSError as error:
        warnings.warn(
            f"cannot store kernels in {cache_dir()} ({error.strerror}), so each process compiles "
            "its own; set TILEOPS_CACHE_DIR to a writable folder",
            stacklevel=1,
        )
