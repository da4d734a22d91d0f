"""Cases and workloads for `add_rms_norm`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from tileops_core.cases import HALVES, Arguments, Case, Inputs, Known, Workload, viewed
from tileops_core.specs.rows.common_cases import (
    HUGE,
    TRAINING,
    backward_cases,
    both_passes,
    row_cases,
)
from tileops_core.specs.rows.rms_norm_cases import plain_rms_norm


def add_rms_norm_cases() -> Iterator[Case]:
    def cancelling(make: Inputs) -> dict[str, Any]:
        given = small(make)
        return {**given, "residual": -given["x"]}

    def huge(make: Inputs) -> dict[str, Any]:
        x = make.randn(*HUGE)
        return {"x": x[1:], "residual": x[:-1], "weight": make.randn(HUGE[1])}

    small = _sizes(3, 5, 128)
    yield from row_cases(_sizes, "residual", "x", "weight")
    yield Case("basic", "no_weight", _sizes(9, 128, weight=False), TRAINING)
    yield Case("basic", "options", _sizes(9, 128, eps=0.7, weight_offset=1.0), TRAINING)
    yield Case("basic", "total_unused", small, TRAINING, unused=("total",))
    yield Case("basic", "out_unused", small, TRAINING, unused=("out",))
    yield Case("extreme", "large", viewed(small, lambda x: x * 4000, "residual"), TRAINING, HALVES)
    zeros = [Known("out", 0.0), Known("total", 0.0)]
    yield Case("extreme", "cancelling", cancelling, TRAINING, known=zeros)
    yield Case("empty", "no_rows", _sizes(0, 128), TRAINING)
    yield Case("empty", "no_columns", _sizes(3, 0), TRAINING)
    yield Case("huge", "rows", huge, batched=("x", "residual"))


def add_rms_norm_workloads() -> Iterable[Workload]:
    return both_passes("16384x4096", _sizes(16384, 4096), _plain_add_rms_norm)


def add_rms_norm_backward_cases() -> Iterator[Case]:
    def after(make: Inputs, given: dict[str, Any]) -> dict[str, Any]:
        total, grad_total = given.pop("x"), given.pop("residual")
        grad = make.randn(*total.shape)
        return {"grad": grad, "grad_total": grad_total, "total": total, **given}

    def huge(make: Inputs) -> dict[str, Any]:
        x = make.randn(*HUGE)
        return {"grad": x[2:], "grad_total": x[1:-1], "total": x[:-2]}

    yield from backward_cases(add_rms_norm_cases(), after)
    yield Case("huge", "rows", huge, batched=("grad", "grad_total", "total"))


def _plain_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return plain_rms_norm(total, weight), total


def _sizes(*shape: int, weight: bool = True, **options: float) -> Arguments:
    return lambda make: {
        "x": make.randn(*shape),
        "residual": make.randn(*shape),
        "weight": make.randn(shape[-1]) if weight else None,
        **options,
    }
