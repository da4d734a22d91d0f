"""Cases and workloads for `layer_norm`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.cases import HALVES, Arguments, Case, Inputs, Known, Workload, viewed
from tileops_core.specs.rows.common_cases import (
    HUGE,
    TRAINING,
    backward_cases,
    both_passes,
    row_cases,
)


def layer_norm_cases() -> Iterator[Case]:
    # With equal weights, a row's sum does not depend on x.
    for case in row_cases(_sizes, "x", "weight", "bias"):
        yield replace(case, constant_sum=case.name == "first_repeated")
    for vectors in ((), ("weight",), ("bias",)):
        name = "_".join(("only_x", *vectors))
        call = _sizes(3, 5, 128, vectors=vectors)
        yield Case("basic", name, call, TRAINING, constant_sum="weight" not in vectors)
    yield Case("basic", "float32_vectors", _sizes(9, 128, dtype=torch.float32), TRAINING)
    for eps in (0.0, 0.7):
        yield Case("basic", f"eps_{eps}", _sizes(9, 128, eps=eps), TRAINING)

    small, wide = _sizes(9, 128), _sizes(2, 70001)
    yield Case("extreme", "large", viewed(small, lambda x: x * 4000, "x"), TRAINING, HALVES)
    # The mean of the squares less the square of the mean would be mostly rounding.
    far = viewed(small, lambda x: x + 1000, "x")
    yield Case("extreme", "far_from_0", far, TRAINING, (torch.float16,))
    yield Case("extreme", "far_from_0_wide", viewed(wide, lambda x: x + 200, "x"), TRAINING)
    rising = viewed(wide, lambda x: x.sort().values, "x")
    yield Case("extreme", "rising", rising, TRAINING)
    constant = viewed(_sizes(9, 111), lambda x: torch.full_like(x, 3), "x")
    yield Case("extreme", "constant", constant, known=[Known("out", lambda given: given["bias"])])
    for name, base in (("narrow", small), ("wide", wide)):
        yield Case("extreme", f"nan_rows_{name}", viewed(base, _spoilt, "x"), gives_nan=True)

    yield Case("empty", "no_rows", _sizes(0, 128), TRAINING)
    yield Case("empty", "no_columns", _sizes(3, 0), TRAINING)
    yield Case("huge", "rows", _sizes(*HUGE), batched=("x",))


def layer_norm_workloads() -> Iterable[Workload]:
    return both_passes("16384x4096", _sizes(16384, 4096), _torch_layer_norm)


def layer_norm_backward_cases() -> Iterator[Case]:
    def huge(make: Inputs) -> dict[str, Any]:
        x = make.randn(*HUGE)  # Shifted by a row, it serves as the gradient too.
        return {"grad": x[1:], "x": x[:-1]}

    yield from backward_cases(
        layer_norm_cases(), lambda make, given: {"grad": make.randn(*given["x"].shape), **given}
    )
    yield Case("huge", "rows", huge, batched=("grad", "x"))


def _torch_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


def _sizes(
    *shape: int,
    vectors: tuple[str, ...] = ("weight", "bias"),
    dtype: torch.dtype | None = None,
    **options: float,
) -> Arguments:
    return lambda make: {
        "x": make.randn(*shape) + 0.5,
        **{name: make.randn(shape[-1], dtype=dtype) for name in vectors},
        **options,
    }


def _spoilt(x: Tensor) -> Tensor:
    x[0, -1], x[-1, -1] = torch.inf, torch.nan
    return x
