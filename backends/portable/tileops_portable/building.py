"""Find a compiled program in the cache, or compile it. Finding one imports no compiler."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from tileops.backend import Program, cached_build, is_cached, no_fork

Opened = TypeVar("Opened")
_SUFFIX = ".so"
_SOURCES = (".py", ".c", ".h")


@no_fork()
def built(target: Any, program: Program, open_file: Callable[[Path], Opened]) -> Opened:
    """A binary is keyed on its traced program. An index from the source saves tracing it again,
    but not for a plugin's program or formula, which may draw on any file."""
    traced = cache(lambda: target.compiler().trace(program))

    def key() -> str:
        return target.compiler().program_key(traced())

    def build(path: Path) -> None:
        target.compiler().build(traced(), path)

    if not is_own(target, program):
        return cached_build(key(), _SUFFIX, build, open_file)
    return cached_build(_index(target, program), _SUFFIX, build, open_file, exact_key=key)


def is_indexed(target: Any, program: Program) -> bool:
    return is_cached(_index(target, program), _SUFFIX)


def is_own(target: Any, program: Program) -> bool:
    """Whether all of its source is in the target's own packages."""
    formulas = (value.__module__ for _, value in program.static if callable(value))
    return _packages([program.path, *formulas]) <= _own_packages(type(target))


def _index(target: Any, program: Program) -> str:
    return repr((program, sources_digest(_own_packages(type(target))), target.build_key()))


def _packages(modules: Iterable[str]) -> frozenset[str]:
    return frozenset(module.partition(":")[0].partition(".")[0] for module in modules)


def _own_packages(kind: type) -> frozenset[str]:
    return _packages(base.__module__ for base in kind.__mro__ if hasattr(base, "compiler"))


@cache
def sources_digest(packages: frozenset[str]) -> str:
    """Programs share macros across files, so any edit to a target's packages makes a new key."""
    digest = hashlib.sha256()
    for package in sorted(packages):
        for folder in getattr(import_module(package), "__path__", ()):
            for path in sorted(p for p in Path(folder).rglob("*") if p.suffix in _SOURCES):
                digest.update(path.read_bytes())
    return digest.hexdigest()
