"""The cache folder and its compiled kernels, shared safely between processes."""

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


def count_event(name: str) -> None:
    """For a field of `CacheInfo`."""
    _events[name] += 1


def cache_dir() -> Path:
    """`$TILEOPS_CACHE_DIR`, or else `tileops` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tileops")
    return Path(os.environ.get("TILEOPS_CACHE_DIR") or default).expanduser().absolute()


def is_writable() -> bool:
    nearest = next(folder for folder in (cache_dir(), *cache_dir().parents) if folder.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def cached_build(
    key: str, suffix: str, build: Callable[[Path], object], load: Callable[[Path], Loaded]
) -> Loaded:
    """Load the file cached under `key`; `build(path)` writes it if it is missing or damaged.

    The key must hold everything that decides the file's content. `load` must be done with the
    path when it returns.
    """
    entry = cache_dir() / f"kernels-v{FORMAT_VERSION}" / digest(key.encode())
    with _building:
        if path := _find_intact(entry, suffix):
            count_event("disk_hits")
            return load(path)
        with tempfile.TemporaryDirectory(prefix="tileops-") as scratch:
            built = Path(scratch, entry.name + suffix)
            build(built)
            count_event("compiles")
            content = built.read_bytes()
            write_whole(entry / (digest(content) + suffix), content, "kernels")
            return load(built)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _find_intact(entry: Path, suffix: str) -> Path | None:
    # A file is named for its content: loading a truncated library would crash the process.
    try:
        files = filter(Path.is_file, entry.iterdir())
        return next((p for p in files if p.name == digest(p.read_bytes()) + suffix), None)
    except OSError:
        return None


def write_whole(path: Path, content: bytes, kind: str) -> None:
    """Readers see all of the content or none, even if this process is killed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, "partial")
            partial.write_bytes(content)
            partial.replace(path)
    except OSError as error:
        warnings.warn(
            f"cannot store {kind} in {cache_dir()} ({error.strerror}), so each process makes "
            "its own; set TILEOPS_CACHE_DIR to a writable folder",
            stacklevel=1,
        )
