"""What the formulas of `templates.py` get as `math`."""

import tilelang.language as T

from tileops_portable.activations import activate, slope
from tileops_portable.language import Expr
from tileops_portable.rows.programs.exponentials import exp, log
from tileops_portable.rows.programs.quick_activations import activate as quick_activate

__all__ = ["activate", "exp", "log", "one_if", "quick_activate", "slope"]


def one_if(condition: Expr) -> Expr:
    return T.if_then_else(condition, T.float32(1), T.float32(0))
