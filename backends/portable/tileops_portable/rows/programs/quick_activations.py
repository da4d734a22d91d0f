"""The activations for kernels that only move memory, where GELU's `erf` would be the bound."""

import math

import tilelang.language as T

from tileops_portable import activations
from tileops_portable.authoring import LOG2_E
from tileops_portable.language import Expr

# Abramowitz and Stegun's formula 26.2.17, which gives Φ to within 1e-7.
_STRETCH = 0.2316419
_SERIES = (0.31938153, -0.356563782, 1.781477937, -1.821255978, 1.330274429)
_PEAK_DENSITY = (2 * math.pi) ** -0.5


def activate(x: Expr, kind: str) -> Expr:
    return x * _share_below(x) if kind == "gelu" else activations.activate(x, kind)


def slope(x: Expr, kind: str) -> Expr:
    if kind != "gelu":
        return activations.slope(x, kind)
    return _share_below(x) + x * _bell(x) * _PEAK_DENSITY


def _bell(x: Expr) -> Expr:
    return T.exp2(x * x * (-0.5 * LOG2_E))


def _share_below(x: Expr) -> Expr:
    t = 1 / (1 + _STRETCH * T.abs(x))
    series = t * (_SERIES[-1] * _PEAK_DENSITY)
    for coefficient in _SERIES[-2::-1]:
        series = t * (series + coefficient * _PEAK_DENSITY)
    tail = series * _bell(x)
    # Not a choice between `tail` and `1 - tail`, which would compile to a branch around each.
    sign = T.if_then_else(x < 0, T.float32(1), T.float32(-1))
    return T.if_then_else(x < 0, T.float32(0), T.float32(1)) + sign * tail
