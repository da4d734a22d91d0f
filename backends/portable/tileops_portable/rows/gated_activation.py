"""`activation(gate) * up` and its backward, as formulas for the elementwise template."""

from collections.abc import Sequence
from typing import Any

from tileops_portable.activations import activate, slope
from tileops_portable.language import Expr
from tileops_portable.rows.elementwise_template import ElementwiseOperator


class GatedActivation(ElementwiseOperator):
    name = "elementwise_gated_activation"
    arguments = ("gate", "up", "activation")

    @staticmethod
    def formula(values: Sequence[Expr], *options: Any) -> Sequence[Expr]:
        gate, up = values
        return [activate(gate, *options) * up]


class GatedActivationBackward(ElementwiseOperator):
    name = "elementwise_gated_activation_backward"
    arguments = ("grad", "gate", "up", "activation")

    @staticmethod
    def formula(values: Sequence[Expr], *options: Any) -> Sequence[Expr]:
        grad, gate, up = values
        return [grad * up * slope(gate, *options), grad * activate(gate, *options)]
