"""The logarithm of softmax along one dimension, and its backward."""

from collections.abc import Iterable

from torch import Tensor

from tileops_core.cases import Case, Workload
from tileops_core.specs.rows.softmax import Softmax, SoftmaxBackward
from tileops_core.specs.rows.softmax_cases import (
    log_softmax_cases,
    log_softmax_workloads,
    softmax_backward_cases,
)


class LogSoftmax(Softmax):
    """`x - log Σ exp(x)` along `dim`. Rows are NaN where `softmax`'s are."""

    name = "log_softmax"

    def reference(self, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        return (x.log_softmax(dim),)

    def cases(self) -> Iterable[Case]:
        return log_softmax_cases()

    def workloads(self) -> Iterable[Workload]:
        return log_softmax_workloads()


class LogSoftmaxBackward(SoftmaxBackward):
    """The gradient of `log_softmax`, given its result: `grad - exp(out) * Σ grad`."""

    name = "log_softmax_backward"

    def reference(self, grad: Tensor, out: Tensor, dim: int) -> tuple[Tensor, ...]:
        return (grad - out.exp() * grad.sum(dim, keepdim=True),)

    def cases(self) -> Iterable[Case]:
        return softmax_backward_cases(Tensor.log_softmax)
