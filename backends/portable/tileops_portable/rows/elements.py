"""`activation`, `add` and `mul`, as formulas for the elementwise template."""

from collections.abc import Sequence
from typing import Any

from tileops_portable.language import Expr
from tileops_portable.rows.elementwise_template import ElementwiseOperator
from tileops_portable.rows.quick_activations import activate


class Activation(ElementwiseOperator):
    name = "elementwise_activation"
    arguments = ("x", "kind")

    @staticmethod
    def formula(values: Sequence[Expr], *options: Any) -> Sequence[Expr]:
        return [activate(values[0], *options)]


class Add(ElementwiseOperator):
    name = "elementwise_add"
    arguments = ("a", "b")
    fast_math = False

    @staticmethod
    def formula(values: Sequence[Expr], *options: Any) -> Sequence[Expr]:
        a, b = values
        return [a + b]


class Mul(ElementwiseOperator):
    name = "elementwise_mul"
    arguments = ("a", "b")
    fast_math = False

    @staticmethod
    def formula(values: Sequence[Expr], *options: Any) -> Sequence[Expr]:
        a, b = values
        return [a * b]


class MulBackward(ElementwiseOperator):
    name = "elementwise_mul_backward"
    arguments = ("grad", "a", "b")
    fast_math = False

    @staticmethod
    def formula(values: Sequence[Expr], *options: Any) -> Sequence[Expr]:
        grad, a, b = values
        return [grad * b, grad * a]
