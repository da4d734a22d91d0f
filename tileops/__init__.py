"""Fast LLM operators written in TileLang, on pluggable backends."""

from tileops import functional, layers, ops, quant
from tileops._autotune import autotune
from tileops._explain import explain
from tileops._get_op import get_op
from tileops_core.disk_cache import cache_info
from tileops_core.errors import BackendUnavailableError, UnsupportedError
from tileops_core.registry import list_backends
from tileops_core.selection import get_backend, set_backend, use_backend

__version__ = "0.1.0+tl"

__all__ = [
    "BackendUnavailableError",
    "UnsupportedError",
    "autotune",
    "cache_info",
    "explain",
    "functional",
    "get_backend",
    "get_op",
    "layers",
    "list_backends",
    "ops",
    "quant",
    "set_backend",
    "use_backend",
]
