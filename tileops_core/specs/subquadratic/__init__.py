"""Attention whose cost grows more slowly than the square of the length."""

from tileops_core.spec import Spec

SPECS: tuple[Spec, ...] = ()
