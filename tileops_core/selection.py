"""Which backend the caller has chosen, for the process and for each thread."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tileops_core.registry import registry

Selection = tuple[str, str | None]
"""A backend's name, and its fallback's."""

# The variable is resolved at the first call, so that a typo cannot break `import tileops`.
_process: Selection = (os.environ.get("TILEOPS_BACKEND", "").strip().lower() or "auto", None)


class _Thread(threading.local):
    """Not a ContextVar: torch.compile(fullgraph=True) cannot read one."""

    def __init__(self) -> None:
        self.selection: Selection | None = None


_thread = _Thread()


def current_selection() -> Selection:
    return _thread.selection or _process


def _canonical(name: str) -> str:
    if isinstance(name, str) and name.strip().lower() == "auto":
        return "auto"
    return registry().require(name).name


def _select(name: str, fallback: str | None) -> Selection:
    return _canonical(name), None if fallback is None else registry().require(fallback).name


def set_backend(name: str, *, fallback: str | None = None) -> None:
    """Choose the backend for the process.

    With `fallback="reference"`, a call that no kernel takes runs there and warns once per op.
    """
    global _process
    _process = _select(name, fallback)


def get_backend() -> str:
    """The canonical name of this thread's backend."""
    return _canonical(current_selection()[0])


@contextmanager
def use_backend(name: str, *, fallback: str | None = None) -> Iterator[None]:
    """Choose the backend for this thread, inside a `with` block."""
    previous = _thread.selection
    _thread.selection = _select(name, fallback)
    try:
        yield
    finally:
        _thread.selection = previous
