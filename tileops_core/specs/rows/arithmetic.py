"""Sums and products of two tensors that broadcast."""

import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Backward, Labels, Options, Output, Spec


class _Arithmetic(Spec):
    def infer(self, a: Tensor, b: Tensor) -> tuple[Output, ...]:
        return (_result(a, b),)

    def flops(self, a: Tensor, b: Tensor) -> int:
        return math.prod(_result(a, b).shape)

    def sharding(self, a: Tensor, b: Tensor) -> Labels:
        return dict.fromkeys(("a", "b", "out"), tuple(range(max(a.dim(), b.dim()))))


class Add(_Arithmetic):
    """`a + b`. They have one dtype, but a float32 scalar goes with any."""

    name = "add"

    def reference(self, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return (a + b,)

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return "a", "b"

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        return {name: _summed(backward, backward.grads[0], name) for name in backward.needed}


class Mul(_Arithmetic):
    """`a * b`. They have one dtype, but a float32 scalar goes with any."""

    name = "mul"

    def reference(self, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return (a * b,)

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        (grad,), given = backward.grads, backward.arguments
        if len(backward.needed) == 2:
            found = backward.run("mul_backward", grad=grad, **given)
        else:
            found = backward.run("mul", a=grad, b=given["b" if "a" in backward.needed else "a"])
        named = zip(sorted(backward.needed), found, strict=True)
        return {name: _summed(backward, terms, name) for name, terms in named}


class MulBackward(Spec):
    """`grad * b` and `grad * a`: the gradients of `mul`, not yet summed where it broadcasts."""

    name = "mul_backward"
    outputs = ("da", "db")

    def infer(self, grad: Tensor, a: Tensor, b: Tensor) -> tuple[Output, ...]:
        result = _result(a, b)
        check_dtype("grad", grad, (result.dtype,))
        check_shape("grad", grad, tuple(result.shape), "as a * b")
        return result, result

    def reference(self, grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return grad * b, grad * a

    def flops(self, grad: Tensor, **_: Any) -> int:
        return 2 * grad.numel()


def _result(a: Tensor, b: Tensor) -> Output:
    check_dtype("a", a, FLOATS)
    check_dtype("b", b, FLOATS)
    main, other = (b, a) if a.dim() < b.dim() else (a, b)
    if not (other.dim() == 0 and main.dim() > 0 and other.dtype == torch.float32):
        check_same_dtype("b", b, "a", a)
    shape: list[int] = []
    for left, right in zip_longest(reversed(a.shape), reversed(b.shape), fillvalue=1):
        if left != 1 and right != 1 and left != right:
            raise ValueError(
                f"a and b must broadcast, got shapes {list(a.shape)} and {list(b.shape)}: "
                f"in dimension {-1 - len(shape)}, neither {left} nor {right} is 1"
            )
        shape.insert(0, right if left == 1 else left)
    return Output(shape, main.dtype)


def _summed(backward: Backward, terms: Tensor, name: str) -> Tensor:
    """Add a gradient up, in one reduction, over the dimensions along which an input broadcast."""
    shape = backward.arguments[name].shape
    padded = (1,) * (terms.dim() - len(shape)) + tuple(shape)
    dims = [dim for dim, size in enumerate(padded) if size == 1 and terms.shape[dim] != 1]
    if dims:
        first, last = dims[0], dims[0] + len(dims) - 1
        if dims[-1] != last:
            terms = terms.movedim(dims, list(range(first, last + 1)))
        (terms,) = backward.run("reduce", x=terms.flatten(first, last), kind="sum", dim=first)
    return terms if terms.dim() == len(shape) and not dims else terms.reshape(shape)
