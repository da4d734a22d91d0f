"""Cases and workloads for `activation`."""

from collections.abc import Iterator

import torch

from tileops_core.cases import Arguments, Case, Known, Workload, viewed
from tileops_core.specs.rows.activation import plain_activation
from tileops_core.specs.rows.activation_backward import ACTIVATIONS
from tileops_core.specs.rows.common_cases import HUGE, TRAINING, both_passes, row_cases


def activation_cases() -> Iterator[Case]:
    yield from row_cases(_sizes, "x")
    for kind in ACTIVATIONS:
        yield Case("basic", kind, _sizes(3, 5, 128, kind=kind), TRAINING)
        saturated = _sizes(9, 128, kind=kind, spread=300)
        yield Case("extreme", f"{kind}_saturated", saturated, TRAINING)
        spoilt = viewed(_sizes(9, 128, kind=kind), lambda x: x.fill_diagonal_(torch.nan), "x")
        yield Case("extreme", f"{kind}_of_nan", spoilt, gives_nan=True)
    for kind in ("relu", "silu"):
        infinite = viewed(_sizes(9, 128, kind=kind), lambda x: x * torch.inf, "x")
        yield Case("extreme", f"{kind}_of_infinities", infinite, gives_nan=True)
    closed = _sizes(4, 128, kind="relu", spread=0)
    yield Case("basic", "relu_at_0", closed, TRAINING, known=[Known("out", 0.0)])
    yield Case("ragged", "scalar", _sizes(), TRAINING)
    yield Case("empty", "no_rows", _sizes(0, 128), TRAINING)
    yield Case("huge", "rows", _sizes(*HUGE), batched=("x",))


def activation_workloads() -> Iterator[Workload]:
    for kind in ("silu", "gelu"):
        yield from both_passes(
            f"{kind} 16384x4096", _sizes(16384, 4096, kind=kind), plain_activation
        )


def _sizes(*shape: int, kind: str = "silu", spread: float = 2.0) -> Arguments:
    return lambda make: {"x": make.randn(*shape).mul_(spread), "kind": kind}
