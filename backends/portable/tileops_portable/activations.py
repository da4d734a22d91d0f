"""The activations and their slopes, as float32 expressions."""

import math

import tilelang.language as T

from tileops_portable.authoring import LOG2_E
from tileops_portable.language import Expr

# SiLU and the tanh form of GELU are both x * sigmoid(gain * (x + cubic * x³)).
_GATES = {"silu": (1.0, 0.0), "gelu_tanh": (math.sqrt(8 / math.pi), 0.044715)}


def activate(x: Expr, kind: str | None) -> Expr:
    if kind is None:
        return x
    if kind == "relu":
        return T.if_then_else(x < 0, T.float32(0), x)  # Not max, which would swallow a NaN.
    if kind == "relu2":
        return activate(x, "relu") * activate(x, "relu")
    return x * _gate(x, kind)


def slope(x: Expr, kind: str) -> Expr:
    if kind == "relu":
        return T.if_then_else(x > 0, T.float32(1), T.float32(0))
    if kind == "relu2":
        return 2 * activate(x, "relu")
    gate = _gate(x, kind)
    if kind == "gelu":
        return gate + x * T.exp2(x * x * (-0.5 * LOG2_E)) * (2 * math.pi) ** -0.5
    gain, cubic = _GATES[kind]
    spread = x * gate * (1 - gate) * gain
    return gate + (spread + spread * x * x * (3 * cubic) if cubic else spread)


def _gate(x: Expr, kind: str) -> Expr:
    if kind == "gelu":
        return 0.5 + 0.5 * T.erf(x * math.sqrt(0.5))
    gain, cubic = _GATES[kind]
    argument = x + cubic * x * x * x if cubic else x
    return 1 / (1 + T.exp2(argument * (-gain * LOG2_E)))
