"""What the formulas of `templates.py` get as `math`."""

import tilelang.language as T

from tileops_portable.activations import activate, slope
from tileops_portable.language import Expr
from tileops_portable.rows.programs.exponentials import exp, log
from tileops_portable.rows.programs.quick_activations import activate as quick_activate

__all__ = ["activate", "exp", "log", "one_if", "quick_activate", "slope"]

abs, erf, max, min, sigmoid, tanh = T.abs, T.erf, T.max, T.min, T.sigmoid, T.tanh
rsqrt, sqrt, where = T.rsqrt, T.sqrt, T.if_then_else


def one_if(condition: Expr) -> Expr:
    return T.if_then_else(condition, T.float32(1), T.float32(0))
