"""Bind kernel classes to a backend's own target."""

import pkgutil
import threading
from collections.abc import Callable

import torch

from tileops.backend import no_fork
from tileops_portable import OPS, KernelTable, class_name
from tileops_portable.target import Target, TileKernel

PARSING = threading.RLock()
"""TileLang parses Python to import a macro or to trace a program. In some releases of CPython,
that fails if two threads do it at once."""


class BoundKernels:
    """Has each class's kernel as an attribute of that name, which is imported at its first use."""

    def __init__(self, target_of: Callable[[torch.device], Target], *tables: KernelTable) -> None:
        """For the kernels of those tables, or else the portable ones."""
        self._target_of = target_of
        self._paths = {
            class_name(path): path
            for table in tables or (OPS,)
            for paths in table.values()
            for path in paths
        }

    def __getattr__(self, name: str) -> TileKernel:
        if name not in self._paths:
            raise AttributeError(name)
        with no_fork(), PARSING:
            kernel: TileKernel = pkgutil.resolve_name(self._paths[name])(self._target_of)
        setattr(self, name, kernel)
        return kernel
