"""All that a backend plugin imports from TileOPs."""

from tileops_core.bounds import out_of_range
from tileops_core.disk_cache import cache_dir, cached_build
from tileops_core.errors import BackendUnavailableError, UnsupportedError
from tileops_core.forks import no_fork
from tileops_core.plans import CACHE_LENGTH_STEP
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
from tileops_core.steps.executor import Loaded
from tileops_core.steps.recipe import Loader, Recipe, Recipes, bind_recipes
from tileops_core.steps.steps import Program, Steps, programs_in
from tileops_core.steps.views import View

__all__ = [
    "CACHE_LENGTH_STEP",
    "INTERFACE_VERSION",
    "Backend",
    "BackendUnavailableError",
    "Call",
    "Config",
    "Kernel",
    "Launcher",
    "Loaded",
    "Loader",
    "Profile",
    "Program",
    "Recipe",
    "Recipes",
    "Steps",
    "TensorMeta",
    "UnsupportedError",
    "View",
    "bind_recipes",
    "cache_dir",
    "cached_build",
    "hookimpl",
    "no_fork",
    "out_of_range",
    "programs_in",
]
