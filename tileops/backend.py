"""All that a backend plugin imports from TileOPs."""

from tileops_core.bounds import out_of_range
from tileops_core.disk_cache import cache_dir, cached_build
from tileops_core.errors import BackendUnavailableError, UnsupportedError
from tileops_core.forks import no_fork
from tileops_core.plugin import (
    INTERFACE_VERSION,
    Backend,
    Call,
    Config,
    Kernel,
    Launcher,
    Profile,
    TensorMeta,
    hookimpl,
)

__all__ = [
    "INTERFACE_VERSION",
    "Backend",
    "BackendUnavailableError",
    "Call",
    "Config",
    "Kernel",
    "Launcher",
    "Profile",
    "TensorMeta",
    "UnsupportedError",
    "cache_dir",
    "cached_build",
    "hookimpl",
    "no_fork",
    "out_of_range",
]
