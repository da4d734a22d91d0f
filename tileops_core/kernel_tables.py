"""Refuse a plugin's backend at once if it has a wrong field, or a misspelt name."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from tileops_core.devices import Abilities
from tileops_core.plugin import Backend
from tileops_core.specs import SPECS
from tileops_core.steps.recipe import is_recipe


def check_fields(backend: Backend) -> None:
    """Those that are read on other backends' behalf, or where a str would pass for a list."""
    kinds: dict[str, Any] = {
        "name": str,
        "interface_version": int,
        "extends": str | None,
        "kernels": Mapping,
        "abilities": Abilities | None,
    }
    for name, kind in kinds.items():
        if not isinstance(value := getattr(backend, name), kind):
            raise TypeError(f"Backend.{name} must be {getattr(kind, '__name__', kind)}: {value!r}")
    aliases = backend.aliases
    if not isinstance(aliases, list | tuple) or not all(isinstance(a, str) for a in aliases):
        raise TypeError(f"Backend.aliases must be a tuple of str: {aliases!r}")
    for op, kernels in backend.kernels.items():
        if not isinstance(kernels, Sequence) or isinstance(kernels, str):
            raise TypeError(f"Backend.kernels[{op!r}] must be a list: {kernels!r}")


def check_table(backend: Backend) -> None:
    """A kernel that is named by a string is checked when it is imported."""
    if unknown := [op for op in backend.kernels if op not in SPECS]:
        raise ValueError(
            f"backend {backend.name!r} lists the op {_with_nearest(unknown[0], SPECS)} "
            "If it is another plugin's op, install that plugin"
        )
    ops: dict[int, tuple[Any, list[str]]] = {}
    for op, entries in backend.kernels.items():
        for entry in entries:
            ops.setdefault(id(entry), (entry, []))[1].append(op)
    for entry, served in ops.values():
        if hasattr(entry, "name") and hasattr(entry, "arguments"):
            check_arguments(entry, served)


def check_arguments(kernel: Any, ops: Iterable[str]) -> None:
    """One kernel may serve several ops, and then lists the arguments of all."""
    if isinstance(kernel.arguments, str):
        raise ValueError(f"{kernel.name}'s arguments must be a tuple, got {kernel.arguments!r}")
    known = {name for op in ops for name in SPECS[op].parameters}
    if is_recipe(kernel) and not known.issuperset(kernel.arguments):  # It may inherit the list.
        known = {name for spec in SPECS.values() for name in spec.parameters}
    if unknown := [name for name in kernel.arguments if name not in known]:
        raise ValueError(f"{kernel.name} lists the argument {_with_nearest(unknown[0], known)}")


def _with_nearest(name: str, known: Iterable[str]) -> str:
    (nearest,) = get_close_matches(str(name), sorted(known), n=1, cutoff=0)
    return f"{name!r}, and there is none of that name; did you mean {nearest!r}?"
