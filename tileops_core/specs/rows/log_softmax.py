"""The logarithm of softmax along one dimension, and its backward."""

from torch import Tensor

from tileops_core.specs.rows.softmax import Softmax, SoftmaxBackward


class LogSoftmax(Softmax):
    """`x - log Σ exp(x)` along `dim`. Rows are NaN where `softmax`'s are."""

    name = "log_softmax"

    def reference(self, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        return (x.log_softmax(dim),)


class LogSoftmaxBackward(SoftmaxBackward):
    """The gradient of `log_softmax`, given its result: `grad - exp(out) * Σ grad`."""

    name = "log_softmax_backward"

    def reference(self, grad: Tensor, out: Tensor, dim: int) -> tuple[Tensor, ...]:
        return (grad - out.exp() * grad.sum(dim, keepdim=True),)
