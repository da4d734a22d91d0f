"""Say whether the right release of TileLang is installed."""

from functools import cache
from importlib import metadata
from importlib.util import find_spec

TILELANG = "0.1.16"


@cache
def missing_tilelang() -> str | None:
    """Why TileLang cannot be used, found without importing it."""
    remedy = f"run pip install tilelang=={TILELANG}"
    if find_spec("tilelang") is None:
        return f"TileLang is not installed; {remedy}"
    found = next((each.version for each in metadata.distributions(name="tilelang")), "unknown")
    if found.partition("+")[0] != TILELANG:
        return f"TileLang {found} is installed, and the programs need {TILELANG}; {remedy}"
    return None
