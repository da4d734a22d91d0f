"""The activations, chosen at run time, from what the vector unit has: exp and division."""

import math

from tileops_ascend.authoring import vector
from tileops_ascend.authoring.language import Buffer, Expr, when

# As `operands.ACTIVATIONS` numbers them. 0 is none.
_RELU, _SILU, _GELU, _GELU_TANH = range(1, 5)
# Abramowitz and Stegun 7.1.26: erfc(z) = exp(-z²)·polynomial(1 / (1 + p·z)), to within 1.5e-7.
_ERFC_P = 0.3275911
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_NO_TAIL_PAST = 20.0


def activate(kind: Expr, x: Buffer, a: Buffer, b: Buffer) -> None:
    """In place. `a` and `b` are scratch of the same shape."""
    with when(kind == _RELU):
        vector.maximum(x, x, 0.0)
    with when(kind == _SILU):
        vector.mul(a, x, -1.0)
        _divide_by_one_plus_exp(x, a)
    with when(kind == _GELU):
        _gelu(x, a, b)
    with when(kind == _GELU_TANH):
        # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        slope = -2 * math.sqrt(2 / math.pi)
        vector.mul(a, x, x)
        vector.mul(a, a, 0.044715 * slope)
        vector.add(a, a, slope)
        vector.mul(a, a, x)
        _divide_by_one_plus_exp(x, a)


def _divide_by_one_plus_exp(x: Buffer, power: Buffer) -> None:
    vector.exp(power, power)
    vector.add(power, power, 1.0)
    vector.div(x, x, power)


def _gelu(x: Buffer, tail: Buffer, t: Buffer) -> None:
    """relu(x) - |x|·erfc(|x| / √2) / 2, which cancels nothing on either side of 0."""
    vector.absolute(tail, x)
    vector.mul(tail, tail, _ERFC_P / math.sqrt(2))
    vector.add(tail, tail, 1.0)
    vector.fill(t, 1.0)
    vector.div(t, t, tail)
    vector.mul(tail, t, _ERFC_COEFFICIENTS[0] / 2)
    for coefficient in _ERFC_COEFFICIENTS[1:]:
        vector.add(tail, tail, coefficient / 2)
        vector.mul(tail, tail, t)
    vector.absolute(t, x)
    vector.minimum(t, t, _NO_TAIL_PAST)
    vector.mul(tail, tail, t)
    vector.mul(t, t, t)
    vector.mul(t, t, -0.5)
    vector.exp(t, t)
    vector.mul(tail, tail, t)
    vector.maximum(x, x, 0.0)
    vector.sub(x, x, tail)
