"""Cases and workloads for `reduce`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import Arguments, Case, Check, Inputs, Known, Workload, amid_poison, viewed
from tileops_core.specs.rows.common_cases import (
    HUGE,
    TRAINING,
    backward_cases,
    both_passes,
    row_cases,
)
from tileops_core.specs.rows.reduce import KINDS, plain_reduce


def reduce_cases() -> Iterator[Case]:
    yield from row_cases(_sizes, "x")
    for kind in KINDS:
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


def reduce_workloads() -> Iterator[Workload]:
    # A sum's gradient is a view, so there is nothing to time.
    yield next(both_passes("sum 16384x4096", _sizes(16384, 4096, kind="sum"), plain_reduce))
    columns = _sizes(16384, 4096, kind="sum", dim=0)
    yield next(both_passes("sum of columns 16384x4096", columns, plain_reduce))
    yield from both_passes("max 16384x4096", _sizes(16384, 4096), plain_reduce)


def reduce_backward_cases() -> Iterator[Case]:
    def after(make: Inputs, given: dict[str, Any]) -> dict[str, Any]:
        x, dim = given["x"], given["dim"]
        out = x.amax(dim, keepdim=True)
        return {"grad": make.randn(*out.shape), "out": out, "x": x, "dim": dim}

    def huge(make: Inputs) -> dict[str, Any]:
        return after(make, _sizes(*HUGE)(make))

    yield from backward_cases(row_cases(_sizes, "x"), after)
    yield Case("huge", "rows", huge, batched=("grad", "out", "x"))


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
