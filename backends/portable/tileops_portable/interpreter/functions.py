"""TileLang's arithmetic in NumPy, by the name of its node or its function."""

import operator
from collections.abc import Callable

import numpy as np
import torch

from tileops_portable.interpreter.lanes import Array


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, as in C."""
    return (a - np.fmod(a, b)) // b if np.result_type(a).kind in "iu" else a / b


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    """For a function of several steps, which should round once."""

    def run(*values: Array) -> Array:
        result = function(*(np.asarray(value, np.float64) for value in values))
        return np.asarray(result).astype(values[0].dtype)

    return run


def _bits(x: Array) -> list[Array]:
    return [(x >> bit) & 1 for bit in range(8 * x.itemsize)]


OPERATORS: dict[str, Callable[[Array, Array], Array]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": np.fmod,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    # As on a GPU, these two prefer a number to a NaN.
    "Min": np.fmin,
    "Max": np.fmax,
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}

_SAME_IN_NUMPY = (
    "ceil copysign cos cosh exp exp2 fabs floor fmod hypot isfinite isinf isnan ldexp log log10 "
    "log1p log2 nextafter sin sinh sqrt tan tanh trunc"
)
_INVERSES = "cos cosh sin sinh tan tan2 tanh"

FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in _INVERSES.split()},
    "any_sync": lambda lanes, vote: np.int32(np.any(vote)),
    "erf": _in_float64(lambda x: torch.erf(torch.tensor(x)).numpy()),
    "exp10": _in_float64(lambda x: 10**x),
    "fma": _in_float64(lambda a, b, c: a * b + c),
    "large_uint_imm": lambda low, high: high << 32 | low,
    "likely": lambda condition: condition,
    "nearbyint": np.rint,
    "pow": np.power,
    "pow_of_int": _in_float64(np.power),
    "round": np.rint,
    "round_ties_away_from_zero": _in_float64(lambda x: np.trunc(x + np.copysign(0.5, x))),
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
}
# The hardware's quick approximations, such as `T.__exp`, are exact here.
_QUICK = "cos exp exp10 log log10 log2 sin tan"
FUNCTIONS |= {f"__{name}": FUNCTIONS[name] for name in _QUICK.split()}

ON_BITS: dict[str, Callable[..., Array]] = {
    "bitwise_and": operator.and_,
    "bitwise_not": operator.invert,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "clz": lambda x: (np.cumsum(_bits(x)[::-1], axis=0) == 0).sum(axis=0),
    "popcount": lambda x: sum(_bits(x)),
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}

COMBINERS: dict[str, np.ufunc] = {
    "add": np.add,
    "sum": np.add,
    "max": np.fmax,
    "min": np.fmin,
    "or": np.bitwise_or,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
}
"""By the names that atomics, reductions and scans give them."""
