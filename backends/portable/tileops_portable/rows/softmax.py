"""Softmax and its backward, as formulas for the row template."""

from tileops_portable.language import Expr
from tileops_portable.rows.row_template import RowOperator


class Softmax(RowOperator):
    name = "row_softmax"
    arguments = ("x", "dim")
    exponential = True

    @staticmethod
    def term(*values: Expr) -> Expr:
        return values[0]

    @staticmethod
    def result(total: Expr, *values: Expr) -> Expr:
        return values[0] * (1 / total)


class SoftmaxBackward(RowOperator):
    name = "row_softmax_backward"
    arguments = ("grad", "out", "dim")

    @staticmethod
    def term(*values: Expr) -> Expr:
        grad, out = values
        return grad * out

    @staticmethod
    def result(total: Expr, *values: Expr) -> Expr:
        grad, out = values
        return out * (grad - total)
