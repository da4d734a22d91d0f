"""Conformance cases for `activation_backward`."""

from collections.abc import Iterator
from typing import Any

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
    Inputs,
    amid_poison,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.rows.activation_backward import ACTIVATIONS


def activation_backward_cases() -> Iterator[Case]:
    def sizes(*shape: int, kind: str = "silu", spread: float = 2.0) -> Arguments:
        return lambda make: {
            "grad": make.randn(*shape),
            "x": make.randn(*shape) * spread,
            "kind": kind,
        }

    def huge(make: Inputs) -> dict[str, Any]:
        x = make.randn(2**19 + 9, 4096)
        return {"grad": x, "x": x, "kind": "silu"}

    for kind in ACTIVATIONS:
        yield Case("ragged", f"{kind}_37x111", sizes(37, 111, kind=kind))
        yield Case("extreme", f"{kind}_saturated", sizes(9, 64, kind=kind, spread=300))
    small = sizes(3, 5, 64)
    checks = Check.VALUES | Check.CONFIGS | Check.REPEATABILITY
    yield Case("basic", "3x5x64", small, checks)
    yield Case("basic", "4x256", sizes(4, 256), dtypes=HALVES)
    yield Case("basic", "relu_at_0", sizes(4, 64, kind="relu", spread=0))
    yield Case("basic", "sizes", small, Check.TRACING, then=[sizes(4, 7, 64)])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small])
    sweep = [sizes(rows, 24) for rows in (2, 3, 17, 64, 129, 300)]
    yield Case("basic", "sweep", sizes(1, 24), Check.COMPILE_STORM, then=sweep)
    yield Case("ragged", "one_element", sizes(1))
    yield Case("ragged", "scalar", sizes())
    yield Case("ragged", "7857x1001", sizes(7857, 1001), hardware=True)
    yield Case("empty", "no_rows", sizes(0, 64))
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, "grad", "x"))
    yield Case("views", "stride_0", viewed(small, lambda t: t[0, 0, 0].expand_as(t), "grad"))
    yield Case("huge", "rows", huge, batched=("grad", "x"))
