"""The sum, mean, maximum or minimum along one dimension, and the backward of the last two."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    Arguments,
    Case,
    Check,
    Inputs,
    Known,
    Workload,
    amid_poison,
    viewed,
)
from tileops_core.checks import (
    FLOATS,
    check_choice,
    check_dim,
    check_dtype,
    check_flag,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Backward, Options, Output, Spec
from tileops_core.specs.rows.common_cases import (
    HUGE,
    TRAINING,
    backward_cases,
    both_passes,
    row_cases,
)

_KINDS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}
_EXTREMES = ("max", "min")


class Reduce(Spec):
    """As `torch.sum`, `mean`, `amax` and `amin`: NaN spreads, and ties share the gradient."""

    name = "reduce"
    saves_outputs = True

    def infer(
        self, x: Tensor, kind: str, dim: int = -1, keepdim: bool = False
    ) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_choice("kind", kind, _KINDS)
        check_dim(dim, "x", x)
        check_flag("keepdim", keepdim)
        if kind in _EXTREMES and x.dim() and x.shape[dim] == 0:
            raise ValueError(
                f"x must not be empty along dim {dim} for {kind!r}, got {list(x.shape)}"
            )
        return (Output(_reduced(x, dim, keepdim), x.dtype),)

    def reference(self, x: Tensor, kind: str, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
        return (_plain(x, kind, dim, bool(keepdim)),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return x.numel()

    def unsaved(self, options: Options) -> tuple[str, ...]:
        return () if options[0] in _EXTREMES else ("x", "out")

    def gradients(self, backward: Backward) -> Mapping[str, Any]:
        x, kind, dim, _ = backward.arguments.values()
        (grad,), out = backward.grads, backward.outputs["out"]
        if grad is None:
            return {"x": None}
        shape = _reduced(x, dim, True)
        grad = grad.reshape(shape)
        if kind in _EXTREMES:
            (dx,) = backward.run("reduce_backward", grad=grad, out=out.reshape(shape), x=x, dim=dim)
            return {"x": dx}
        length = x.shape[dim] if x.shape else 1
        return {"x": (grad / length if kind == "mean" else grad).expand(x.shape)}

    def cases(self) -> Iterable[Case]:
        return _cases()

    def workloads(self) -> Iterable[Workload]:
        # A sum's gradient is a view, so there is nothing to time.
        yield next(both_passes("sum 16384x4096", _sizes(16384, 4096, kind="sum"), _plain))
        columns = _sizes(16384, 4096, kind="sum", dim=0)
        yield next(both_passes("sum of columns 16384x4096", columns, _plain))
        yield from both_passes("max 16384x4096", _sizes(16384, 4096), _plain)


class ReduceBackward(Spec):
    """`grad`, shared between the elements of `x` along `dim` that equal `out`."""

    name = "reduce_backward"
    outputs = ("dx",)

    def infer(self, grad: Tensor, out: Tensor, x: Tensor, dim: int = -1) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_dim(dim, "x", x)
        for name, tensor in (("grad", grad), ("out", out)):
            check_same_dtype(name, tensor, "x", x)
            check_shape(name, tensor, tuple(_reduced(x, dim, True)), "as x, with 1 at dim")
        return (Output(x.shape, x.dtype),)

    def reference(self, grad: Tensor, out: Tensor, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        chosen = x == out
        return (grad / chosen.sum(dim, keepdim=True) * chosen,)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 3 * x.numel()

    def cases(self) -> Iterable[Case]:
        def after(make: Inputs, given: dict[str, Any]) -> dict[str, Any]:
            x, dim = given["x"], given["dim"]
            out = x.amax(dim, keepdim=True)
            return {"grad": make.randn(*out.shape), "out": out, "x": x, "dim": dim}

        def huge(make: Inputs) -> dict[str, Any]:
            return after(make, _sizes(*HUGE)(make))

        yield from backward_cases(row_cases(_sizes, "x"), after)
        yield Case("huge", "rows", huge, batched=("grad", "out", "x"))


def _reduced(x: Tensor, dim: int, keepdim: bool) -> list[int]:
    shape = list(x.shape)
    if shape:
        dim = int(dim) % len(shape)
        shape[dim : dim + 1] = [1] if keepdim else []
    return shape


def _plain(x: Tensor, kind: str, dim: int, keepdim: bool = False) -> Tensor:
    return _KINDS[kind](x, dim, keepdim)


def _sizes(*shape: int, kind: str = "max", dim: int = -1, **options: bool) -> Arguments:
    return lambda make: {"x": make.randn(*shape), "kind": kind, "dim": dim, **options}


def _spoilt(x: Tensor) -> Tensor:
    x[0, 0], x[1, 1], x[2, 2], x[3, 3], x[3, 2] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.inf,
        -torch.inf,
    )
    return x


def _cases() -> Iterator[Case]:
    yield from row_cases(_sizes, "x")
    for kind in _KINDS:
        for name, shape, dim in (
            ("rows", (3, 11, 128), 2),
            ("ragged_rows", (37, 111), -1),
            ("long_rows", (4, 70001), -1),
            ("columns", (3, 111, 128), -2),
            ("long_columns", (4096, 5), 0),
        ):
            call = _sizes(*shape, kind=kind, dim=dim)
            yield Case("ragged", f"{kind}_of_{name}", call, TRAINING)
            if len(shape) == 2:
                spoilt = viewed(call, _spoilt, "x")
                yield Case("extreme", f"{kind}_of_{name}_with_nan", spoilt, gives_nan=True)
        yield Case("basic", f"{kind}_keepdim", _sizes(9, 128, kind=kind, keepdim=True), TRAINING)
        yield Case("empty", f"{kind}_of_no_rows", _sizes(0, 128, kind=kind), TRAINING)
    for kind in ("sum", "max"):
        yield Case("ragged", f"{kind}_of_a_scalar", _sizes(kind=kind), TRAINING)
        columns = _sizes(4096, 4104, kind=kind, dim=0)
        yield Case("ragged", f"{kind}_of_4104_columns", columns, Check.REPEATABILITY, hardware=True)

    # The zeros that pad a tile must neither win nor tie.
    for kind, shift in (("max", -9), ("min", 9)):
        for name, call in (
            ("row", _sizes(5, 111, kind=kind)),
            ("column", _sizes(111, 128, kind=kind, dim=0)),
        ):
            beyond = viewed(call, partial(torch.add, other=shift), "x")
            yield Case("extreme", f"{kind}_{name}_beyond_0", beyond, TRAINING)
    tied = viewed(_sizes(5, 111), torch.zeros_like, "x")
    yield Case("extreme", "all_tied", tied, TRAINING, known=[Known("out", 0.0)])
    yield Case("extreme", "some_tied", viewed(_sizes(9, 128), torch.round, "x"), TRAINING)
    lowest = viewed(_sizes(5, 111), lambda x: torch.full_like(x, -math.inf), "x")
    yield Case("extreme", "only_minus_infinity", lowest, TRAINING)
    # A running sum in bfloat16 would stop growing at 256.
    ones = viewed(_sizes(4, 70001, kind="mean"), torch.ones_like, "x")
    yield Case("extreme", "mean_of_ones", ones, known=[Known("out", 1.0)])

    boxed = viewed(_sizes(3, 111, 128, kind="sum", dim=1), amid_poison, "x")
    yield Case("poison", "around_columns", boxed, TRAINING)
    yield Case(
        "empty", "sum_of_nothing", _sizes(3, 0, kind="sum"), TRAINING, known=[Known("out", 0.0)]
    )
    yield Case("empty", "mean_of_nothing", _sizes(3, 0, kind="mean"), gives_nan=True)
    yield Case("huge", "rows", _sizes(*HUGE), batched=("x",))
    yield Case("huge", "columns", _sizes(2**17 + 9, 128, 128, dim=1), batched=("x",))
    later = [_sizes(rows, 128, kind="mean", dim=0) for rows in (17, 57)]
    yield Case("basic", "mean_sizes", _sizes(9, 128, kind="mean", dim=0), Check.TRACING, then=later)
    sweep = [_sizes(3, width) for width in range(66, 129, 3)]
    yield Case("basic", "width_sweep", _sizes(3, 65), Check.COMPILE_STORM, then=sweep)
