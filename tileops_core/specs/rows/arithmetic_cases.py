"""Cases and workloads for `add` and `mul`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import Arguments, Case, Check, Inputs, Workload, viewed
from tileops_core.specs.rows.common_cases import (
    HUGE,
    TRAINING,
    backward_cases,
    both_passes,
    row_cases,
)


def add_cases() -> Iterator[Case]:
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


mul_cases = add_cases


def add_workloads() -> Iterator[Workload]:
    # Between equal shapes, the backward pass has nothing to compute.
    yield next(both_passes("16384x4096", _sizes(16384, 4096), _plain_add))
    yield from both_passes("16384x4096 and a row", _pair((16384, 4096), (4096,)), _plain_add)


def mul_workloads() -> Iterator[Workload]:
    yield from both_passes("16384x4096", _sizes(16384, 4096), _plain_mul)
    yield next(both_passes("16384x4096 by a column", _pair((16384, 4096), (16384, 1)), _plain_mul))


def mul_backward_cases() -> Iterator[Case]:
    def after(make: Inputs, given: dict[str, Any]) -> dict[str, Any]:
        shape = torch.broadcast_shapes(given["a"].shape, given["b"].shape)
        return {"grad": make.randn(*shape), **given}

    def huge(make: Inputs) -> dict[str, Any]:
        given = _huge(make)
        return {"grad": given["a"], **given}

    yield from backward_cases(add_cases(), after)
    yield Case("huge", "rows", huge, batched=("grad", "a", "b"))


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
