"""Sums and products of two tensors that broadcast."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import Arguments, Case, Check, Inputs, Workload, viewed
from tileops_core.checks import FLOATS, check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Backward, Options, Output, Spec
from tileops_core.specs.rows.common_cases import (
    HUGE,
    TRAINING,
    backward_cases,
    both_passes,
    row_cases,
)


class _Arithmetic(Spec):
    def infer(self, a: Tensor, b: Tensor) -> tuple[Output, ...]:
        return (_result(a, b),)

    def flops(self, a: Tensor, b: Tensor) -> int:
        return math.prod(_result(a, b).shape)

    def cases(self) -> Iterable[Case]:
        return _cases()


class Add(_Arithmetic):
    """`a + b`. They have one dtype, but a float32 scalar goes with any."""

    name = "add"

    def reference(self, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return (a + b,)

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return "a", "b"

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        return {name: _summed(backward, backward.grads[0], name) for name in backward.needed}

    def workloads(self) -> Iterable[Workload]:
        # Between equal shapes, the backward pass has nothing to compute.
        yield next(both_passes("16384x4096", _sizes(16384, 4096), _plain_add))
        yield from both_passes("16384x4096 and a row", _pair((16384, 4096), (4096,)), _plain_add)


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

    def workloads(self) -> Iterable[Workload]:
        yield from both_passes("16384x4096", _sizes(16384, 4096), _plain_mul)
        yield next(
            both_passes("16384x4096 by a column", _pair((16384, 4096), (16384, 1)), _plain_mul)
        )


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

    def cases(self) -> Iterable[Case]:
        def after(make: Inputs, given: dict[str, Any]) -> dict[str, Any]:
            return {"grad": make.randn(*_result(**given).shape), **given}

        def huge(make: Inputs) -> dict[str, Any]:
            given = _huge(make)
            return {"grad": given["a"], **given}

        yield from backward_cases(_cases(), after)
        yield Case("huge", "rows", huge, batched=("grad", "a", "b"))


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


def _plain_add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def _plain_mul(a: Tensor, b: Tensor) -> Tensor:
    return a * b


def _pair(left: Sequence[int], right: Sequence[int]) -> Arguments:
    return lambda make: {"a": make.randn(*left), "b": make.randn(*right)}


def _sizes(*shape: int) -> Arguments:
    return _pair(shape, shape)


def _huge(make: Inputs) -> dict[str, Any]:
    x = make.randn(*HUGE)
    return {"a": x[1:], "b": x[:-1]}


def _cases() -> Iterator[Case]:
    yield from row_cases(_sizes, "b", "a")
    for left, right in (
        ((3, 5, 128), (128,)),
        ((128,), (1, 33, 128)),
        ((33, 128), (33, 1)),
        ((33, 1), (1, 128)),
        ((3, 5, 128), (3, 1, 128)),
        ((3, 5, 4, 128), (5, 1, 128)),
        ((37, 111), (111,)),
        ((33, 128), ()),
        ((), ()),
    ):
        name = "_with_".join("x".join(map(str, shape)) or "scalar" for shape in (left, right))
        yield Case("ragged", name, _pair(left, right), TRAINING)
    many = _pair((4099, 4096), (4096,))
    yield Case("ragged", "4099x4096_with_4096", many, TRAINING | Check.REPEATABILITY, hardware=True)
    wide_scalar = viewed(_pair((33, 128), ()), lambda b: b.float() / 3, "b")
    yield Case("basic", "float32_scalar", wide_scalar, TRAINING)
    column = viewed(_pair((33, 128), (33, 3)), lambda b: b[:, 1:2], "b")
    yield Case("views", "column_of_a_matrix", column, TRAINING)

    infinite = viewed(
        _sizes(9, 128),
        lambda x: x.round().mul(torch.inf).nan_to_num(0, torch.inf, -torch.inf),
        "a",
        "b",
    )
    yield Case("extreme", "infinities", infinite, gives_nan=True)
    yield Case("empty", "no_rows", _pair((0, 128), (128,)), TRAINING)
    yield Case("empty", "no_columns", _pair((3, 0), (3, 1)), TRAINING)
    yield Case("huge", "rows", _huge, batched=("a", "b"))
    later = [_pair((2, length, 128), (128,)) for length in (196, 257)]
    yield Case("basic", "broadcast_sizes", _pair((2, 9, 128), (128,)), Check.TRACING, then=later)
