"""Products with 2:4 sparse weights."""

from tileops_core.spec import Spec

SPECS: tuple[Spec, ...] = ()
