"""Products with INT4 weights."""

from tileops_core.spec import Spec

SPECS: tuple[Spec, ...] = ()
