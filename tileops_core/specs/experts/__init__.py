"""Mixtures of experts."""

from tileops_core.spec import Spec

SPECS: tuple[Spec, ...] = ()
