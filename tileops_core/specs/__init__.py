"""Every operator, by name."""

from tileops_core.spec import Spec
from tileops_core.specs import (
    attention,
    experts,
    int4,
    latent,
    matmul,
    rows,
    sparse24,
    subquadratic,
)

_FAMILIES = (matmul, int4, sparse24, experts, attention, latent, subquadratic, rows)
SPECS: dict[str, Spec] = {spec.name: spec for family in _FAMILIES for spec in family.SPECS}
"""Plugins' ops join it once the registry has been made."""
OWN_OPS = tuple(SPECS)
