"""Softmax, its logarithm and their backwards, as formulas for the row template."""

from tileops_portable.language import Expr
from tileops_portable.rows.exponentials import exp, log
from tileops_portable.rows.row_template import RowOperator


class Softmax(RowOperator):
    name = "row_softmax"
    arguments = ("x", "dim")
    exponential = True

    @staticmethod
    def term(*values: Expr) -> Expr:
        return exp(values[0])

    @staticmethod
    def result(total: Expr, *values: Expr) -> Expr:
        return exp(values[0]) * (1 / total)


class LogSoftmax(Softmax):
    name = "row_log_softmax"

    @staticmethod
    def result(total: Expr, *values: Expr) -> Expr:
        return values[0] - log(total)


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


class LogSoftmaxBackward(SoftmaxBackward):
    name = "row_log_softmax_backward"

    @staticmethod
    def term(*values: Expr) -> Expr:
        return values[0]

    @staticmethod
    def result(total: Expr, *values: Expr) -> Expr:
        grad, out = values
        return grad - exp(out) * total
