"""Spare the compiler its questions to Z3, in a program that allows Z3 no time to answer.

TileLang has no switch for Z3. With `language.QUICK_PROVER` every answer is "not proved", but each
analysis still sets up a solver to hear it, which is about half the time of lowering. `prover.c`
gives that answer itself. The generated code is the same, and other programs still ask Z3.
"""

import ctypes
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from tileops.backend import cached_build
from tileops_portable.probe import missing_tilelang

_SOURCE = Path(__file__).with_suffix(".c")


@cache
def load() -> ctypes.CDLL:
    """A function comes from the first library that has it. So this must precede TileLang's
    import; in a process that has imported it already, Z3 is asked as usual."""

    def build(path: Path) -> None:
        subprocess.check_call(["g++", "-xc", "-shared", "-fPIC", _SOURCE, "-ldl", "-o", path])

    key = repr((platform.machine(), platform.libc_ver(), _SOURCE.read_text()))
    # Another release of TileLang must not find it.
    mode = ctypes.RTLD_LOCAL if missing_tilelang() else ctypes.RTLD_GLOBAL
    return cached_build(key, ".so", build, partial(ctypes.CDLL, mode=mode), counted=False)


@contextmanager
def giving_up(at_once: bool) -> Iterator[None]:
    """Holds for this thread alone."""
    load().give_up(at_once)
    try:
        yield
    finally:
        load().give_up(False)
