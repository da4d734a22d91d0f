"""List the backends, their devices, and why any cannot run."""

import argparse

from tileops import list_backends
from tileops.cli._common import print_table, printable
from tileops_core.provenance import versions
from tileops_core.registry import registry
from tileops_core.selection import current_selection
from tileops_core.specs import OWN_OPS, SPECS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    print(f"selected backend: {current_selection()[0]}\n")
    rows = [("backend", "available", "devices, or what is missing")]
    for backend in sorted(list_backends(), key=lambda backend: not backend.available):
        aliases = f" ({', '.join(backend.aliases)})" if backend.aliases else ""
        detail = backend.reason or "; ".join(backend.devices)
        rows.append((backend.name + aliases, "yes" if backend.available else "no", detail))
    print_table(rows)
    bundles = (line for backend in registry().backends.values() for line in backend.bundles())
    for line in dict.fromkeys(bundles):
        print(printable(f"\nbundle {line}", keep="\n"))
    if of_plugins := [name for name in SPECS if name not in OWN_OPS]:
        print(f"\nops of plugins: {', '.join(of_plugins)}")
    return 0
