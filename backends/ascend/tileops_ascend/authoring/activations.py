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
# Past this, tanh is 1 in float32 and the exponential would soon overflow.
_SATURATED = 40.0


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
        _tanh_exponent(a, x, 1.0)
        _divide_by_one_plus_exp(x, a)


def slope(kind: Expr, out: Buffer, x: Buffer, a: Buffer, b: Buffer) -> None:
    """The activation's derivative at `x`. `a` and `b` are scratch of the same shape."""
    vector.fill(out, 1.0)
    with when(kind == _RELU):
        vector.one_if_positive(out, x)
    with when(kind == _SILU):
        vector.mul(a, x, -1.0)
        vector.convert(b, a)
        _sigmoid_slope(out, a, b)
    with when(kind == _GELU):
        _gelu_slope(out, x, a, b)
    with when(kind == _GELU_TANH):
        vector.maximum(out, x, -_NO_TAIL_PAST)
        vector.minimum(out, out, _NO_TAIL_PAST)
        _tanh_exponent(a, out, 1.0)
        _tanh_exponent(b, out, 3.0)
        vector.fill(out, 1.0)
        _sigmoid_slope(out, a, b)


def cap(x: Buffer, scratch: Buffer, limit: Expr) -> None:
    """`limit · tanh(x / 2)`, in place."""
    vector.minimum(x, x, _SATURATED)
    vector.exp(x, x)
    vector.add(scratch, x, 1.0)
    vector.add(x, x, -1.0)
    vector.div(x, x, scratch)
    vector.mul(x, x, limit)


def cap_slope(out: Buffer, capped: Buffer, inverse_limit: Expr) -> None:
    vector.mul(out, capped, inverse_limit)
    vector.mul(out, out, out)
    vector.mul(out, out, -1.0)
    vector.add(out, out, 1.0)


def _tanh_exponent(out: Buffer, x: Buffer, cubes: float) -> None:
    """-2u, since (1 + tanh(u)) / 2 is the sigmoid of 2u. With three `cubes`, x times its slope."""
    factor = -2 * math.sqrt(2 / math.pi)
    vector.mul(out, x, x)
    vector.mul(out, out, cubes * 0.044715 * factor)
    vector.add(out, out, factor)
    vector.mul(out, out, x)


def _sigmoid_slope(ones: Buffer, power: Buffer, growth: Buffer) -> None:
    """Of x·s, where s = 1 / (1 + exp(power)), and `growth` is x times the slope of `power`."""
    _divide_by_one_plus_exp(ones, power)
    vector.add(power, ones, -1.0)
    vector.mul(power, power, growth)
    vector.add(power, power, 1.0)
    vector.mul(ones, ones, power)


def _divide_by_one_plus_exp(x: Buffer, power: Buffer) -> None:
    vector.exp(power, power)
    vector.add(power, power, 1.0)
    vector.div(x, x, power)


def _scaled_tail(tail: Buffer, x: Buffer, t: Buffer) -> None:
    """erfc(|x| / √2) / 2, over exp(-x² / 2). It leaves |x| in `t`, up to where tails end."""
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


def _times_bell(tail: Buffer, t: Buffer) -> None:
    vector.mul(t, t, t)
    vector.mul(t, t, -0.5)
    vector.exp(t, t)
    vector.mul(tail, tail, t)


def _gelu(x: Buffer, tail: Buffer, t: Buffer) -> None:
    """relu(x) - |x|·erfc(|x| / √2) / 2, which cancels nothing on either side of 0."""
    _scaled_tail(tail, x, t)
    vector.mul(tail, tail, t)
    _times_bell(tail, t)
    vector.maximum(x, x, 0.0)
    vector.sub(x, x, tail)


def _gelu_slope(out: Buffer, x: Buffer, low: Buffer, t: Buffer) -> None:
    """`low` is the slope at -|x|. That at |x| is 1 - low."""
    _scaled_tail(low, x, t)
    vector.mul(out, t, (2 * math.pi) ** -0.5)
    vector.sub(low, low, out)
    _times_bell(low, t)
    vector.one_if_positive(out, x)
    vector.mul(t, low, -2.0)
    vector.add(t, t, 1.0)
    vector.mul(out, out, t)
    vector.add(out, out, low)
