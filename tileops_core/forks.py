"""Keep a forked child working. It inherits every lock, but not the threads that hold them."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Its fork hook holds up every new lock. Hooks run from the last that was registered, so ours waits
# for a build first, while that can still take its lock.
import filelock  # noqa: F401

# Reached only if the work that a fork waits for is itself waiting for the forking thread.
_LONGEST_WAIT = 300.0
_busy_threads: list[int] = []
_changed = threading.Condition()


@contextmanager
def no_fork() -> Iterator[None]:
    """Make another thread's `os.fork` wait until the block ends. Blocks may overlap and nest.

    It is for work that a child could not take over half done, such as an import, a call into a
    compiler, or anything under a lock. `subprocess` does not wait.
    """
    thread = threading.get_ident()
    with _changed:
        _busy_threads.append(thread)
    try:
        yield
    finally:
        with _changed:
            _busy_threads.remove(thread)
            _changed.notify_all()


def _before_fork() -> None:
    _changed.acquire()
    if not _changed.wait_for(lambda: {*_busy_threads} <= {threading.get_ident()}, _LONGEST_WAIT):
        warnings.warn("forking while another thread compiles; the child may hang", stacklevel=1)


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _busy_threads[:] = [thread for thread in _busy_threads if thread == threading.get_ident()]


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _changed.release(), after_in_child=_in_child
)


class ProcessLock:
    """A reentrant lock that a forked child finds free, unless its own thread holds it.

    It lives as long as the process does.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._free)

    def _free(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()

    def acquire(self) -> None:
        self._lock.acquire()

    def release(self, *exception: object) -> None:
        self._lock.release()

    __enter__, __exit__ = acquire, release
