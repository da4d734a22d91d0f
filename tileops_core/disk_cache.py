"""The cache folder and its compiled kernels, shared safely between processes."""

import hashlib
import os
import re
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from filelock import FileLock

from tileops_core.forks import ProcessLock

FORMAT_VERSION = 1
DIGEST = re.compile("[0-9a-f]{32}")
LINK_SUFFIX, LOCK_SUFFIX = ".link", ".lock"
PARTIAL = "partial"
"""The name of a file that is still being written, alone in a temporary folder."""

Loaded = TypeVar("Loaded")
_events: Counter[str] = Counter()
# Compilers keep global state, so one thread builds at a time.
_building = ProcessLock()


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


def kernels_dir() -> Path:
    return cache_dir() / f"kernels-v{FORMAT_VERSION}"


def is_writable() -> bool:
    nearest = next(folder for folder in (cache_dir(), *cache_dir().parents) if folder.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def cached_build(
    key: str,
    suffix: str,
    build: Callable[[Path], object],
    load: Callable[[Path], Loaded],
    *,
    exact_key: Callable[[], str] | None = None,
    counted: bool = True,
) -> Loaded:
    """Load the file cached under `key`; `build(path)` writes it if it is missing or damaged.

    The key must hold everything that decides the file's content. `load` must be done with the
    path when it returns. Of several processes that want one file, one builds it and the rest wait.

    Args:
        exact_key: gives a key that is slower to find, but changes only when the content would.
            It is called only for a new `key`, so that an edit elsewhere rebuilds nothing.
        counted: whether it is a kernel, for `cache_info`.
    """
    with _building:
        entry = kernels_dir() / digest(key.encode())
        if exact_key is not None:
            entry = _follow(entry, exact_key)
        with ExitStack() as held:
            if not (path := _find_intact(entry, suffix)):
                held.enter_context(_locked(entry))
                path = _find_intact(entry, suffix)
            if path:
                _events["disk_hits"] += counted
                return load(path)
            built = held.enter_context(_scratch_folder()) / (entry.name + suffix)
            build(built)
            _events["compiles"] += counted
            _store(entry, built.read_bytes(), suffix)
            return load(built)


def is_cached(key: str, suffix: str) -> bool:
    """Whether `cached_build`, with some `exact_key`, would find the file without calling that."""
    link = _find_intact(kernels_dir() / digest(key.encode()), LINK_SUFFIX)
    return bool(link and _find_intact(kernels_dir() / link.read_text(), suffix))


def _follow(entry: Path, exact_key: Callable[[], str]) -> Path:
    """The entry of the exact key, whose name this one keeps."""
    if link := _find_intact(entry, LINK_SUFFIX):
        return kernels_dir() / link.read_text()
    name = digest(exact_key().encode())
    _store(entry, name.encode(), LINK_SUFFIX)
    return kernels_dir() / name


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """The system frees the lock of a process that dies."""
    lock = entry / (entry.name + LOCK_SUFFIX)
    with ExitStack() as held:
        with suppress(OSError):  # Nothing can be stored there, so there is nothing to wait for.
            held.enter_context(FileLock(lock))
        yield
        with suppress(OSError):  # Whoever comes now finds the file, and needs no lock.
            lock.unlink()


def _store(entry: Path, content: bytes, suffix: str) -> None:
    write_whole(entry / (digest(content) + suffix), content, "kernels")


def digest(content: bytes) -> str:
    """The name that the cache gives that content."""
    return hashlib.sha256(content).hexdigest()[:32]


def _find_intact(entry: Path, suffix: str) -> Path | None:
    # A file is named for its content: loading a truncated library would crash the process.
    try:
        files = filter(Path.is_file, entry.iterdir())
        return next((p for p in files if p.name == digest(p.read_bytes()) + suffix), None)
    except OSError:
        return None


@contextmanager
def _scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Unlike a `TemporaryDirectory`, it is not removed when a forked child exits."""
    owner, folder = os.getpid(), tempfile.mkdtemp(dir=parent)
    try:
        yield Path(folder)
    finally:
        if os.getpid() == owner:
            shutil.rmtree(folder, ignore_errors=True)


def _replace(path: Path, content: bytes) -> None:
    """Readers see all of the content or none, even if the disk fills or this process is killed."""
    with _scratch_folder(path.parent) as scratch:
        with open(scratch / PARTIAL, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Some file systems find only now that they are full.
        if path.is_file():
            shutil.copymode(path, file.name)
        os.replace(file.name, path)


def is_stream(path: Path) -> bool:
    """A pipe, a terminal or the like, which is written to and never replaced."""
    open_already = str(path).startswith(("/dev/std", "/dev/fd/"))
    return open_already or (path.exists() and not path.is_file())


def write_output(path: Path, content: bytes) -> None:
    """Write a file that the user has named. After an OSError, it still has its last content."""
    if is_stream(path):
        with open(path, "ab") as stream:
            stream.write(content)
    else:
        _replace(Path(os.path.realpath(path)), content)  # A link stays a link.


def write_whole(path: Path, content: bytes, kind: str) -> None:
    """Store an entry of the cache, or warn."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, content)
    except OSError as error:
        warnings.warn(
            f"cannot store {kind} in {cache_dir()} ({error.strerror}), so each process makes "
            "its own; set TILEOPS_CACHE_DIR to a writable folder",
            stacklevel=1,
        )
