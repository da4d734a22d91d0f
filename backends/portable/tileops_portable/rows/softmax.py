"""Softmax, its logarithm and their backwards, as formulas for the row template."""

from typing import Any

from tileops_portable.authoring import RowOperator, Value


class Softmax(RowOperator):
    name = "row_softmax"
    arguments = ("x", "dim")
    exponential = fast_math = True

    @staticmethod
    def term(math: Any, x: Value) -> Value:
        return math.exp(x)

    @staticmethod
    def result(math: Any, total: Value, x: Value) -> Value:
        return math.exp(x) * (1 / total)


class LogSoftmax(Softmax):
    name = "row_log_softmax"

    @staticmethod
    def result(math: Any, total: Value, x: Value) -> Value:
        return x - math.log(total)


class SoftmaxBackward(RowOperator):
    name = "row_softmax_backward"
    arguments = ("grad", "out", "dim")
    zeros_add_nothing = fast_math = True

    @staticmethod
    def term(math: Any, grad: Value, out: Value) -> Value:
        return grad * out

    @staticmethod
    def result(math: Any, total: Value, grad: Value, out: Value) -> Value:
        return out * (grad - total)


class LogSoftmaxBackward(SoftmaxBackward):
    name = "row_log_softmax_backward"

    @staticmethod
    def term(math: Any, grad: Value, out: Value) -> Value:
        return grad

    @staticmethod
    def result(math: Any, total: Value, grad: Value, out: Value) -> Value:
        return grad - math.exp(out) * total
