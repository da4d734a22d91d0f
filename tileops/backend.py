"""All that a plugin imports from TileOPs."""

from tileops_core.bounds import Bound, out_of_range
from tileops_core.cases import Case, Check, Inputs, Known, Workload
from tileops_core.checks import (
    FLOATS,
    INDICES,
    check_dtype,
    check_number,
    check_same_dtype,
    check_shape,
)
from tileops_core.devices import Abilities
from tileops_core.disk_cache import cache_dir, cached_build, digest, is_cached
from tileops_core.errors import BackendUnavailableError, MissingProgramError, UnsupportedError
from tileops_core.forks import no_fork
from tileops_core.plans import CACHE_LENGTH_STEP, describe_tensors_with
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
from tileops_core.spec import Backward, Output, Spec
from tileops_core.steps.executor import Loaded, Placed
from tileops_core.steps.recipe import Loader, Recipe, Recipes
from tileops_core.steps.steps import Program, Steps, programs_in
from tileops_core.steps.views import View

__all__ = [
    "CACHE_LENGTH_STEP",
    "FLOATS",
    "INDICES",
    "INTERFACE_VERSION",
    "Abilities",
    "Backend",
    "BackendUnavailableError",
    "Backward",
    "Bound",
    "Call",
    "Case",
    "Check",
    "Config",
    "Inputs",
    "Kernel",
    "Known",
    "Launcher",
    "Loaded",
    "Loader",
    "MissingProgramError",
    "Output",
    "Placed",
    "Profile",
    "Program",
    "Recipe",
    "Recipes",
    "Spec",
    "Steps",
    "TensorMeta",
    "UnsupportedError",
    "View",
    "Workload",
    "cache_dir",
    "cached_build",
    "check_dtype",
    "check_number",
    "check_same_dtype",
    "check_shape",
    "describe_tensors_with",
    "digest",
    "hookimpl",
    "is_cached",
    "no_fork",
    "out_of_range",
    "programs_in",
]
