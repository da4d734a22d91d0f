"""Conformance cases for the steps of `moe`. Its own cases reach them too."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    Arguments,
    Case,
    Check,
    Excerpt,
    Inputs,
    amid_poison,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.experts.moe_cases import GPT_OSS, choices, with_marks

Sizes = Callable[[int, int, int], Arguments]
"""From the tokens, `k` and a row's width."""


def _common_cases(sizes: Sizes, *tensors: str) -> Iterator[Case]:
    small = sizes(13, 2, 64)
    yield Case("basic", "13x2x64", small, Check.VALUES | Check.CONFIGS | Check.REPEATABILITY)
    yield Case("ragged", "5x11x1096", sizes(5, 11, 1096))
    yield Case("ragged", "9x3x135", sizes(9, 3, 135))
    yield Case("empty", "no_tokens", sizes(0, 2, 64))
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, *tensors))
    yield Case("basic", "sizes", small, Check.TRACING, then=[sizes(17, 2, 64)])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small])
    sweep = [sizes(tokens, 1 + tokens % 3, 64) for tokens in (2, 3, 17, 64)]
    yield Case("basic", "sweep", sizes(1, 2, 64), Check.COMPILE_STORM, then=sweep)


def _unsorted(tokens: int, k: int, width: int, experts: int = 12) -> Arguments:
    return lambda make: {
        "x": make.randn(tokens, width),
        "ids": with_marks(choices(make, tokens, k, experts), experts),
        "experts": experts,
    }


def moe_dispatch_cases() -> Iterator[Case]:
    yield from _common_cases(_unsorted, "x", "ids")
    yield Case("basic", "int32", viewed(_unsorted(13, 2, 64), Tensor.int, "ids"))
    same = viewed(_unsorted(64, 64, 8, 64), torch.zeros_like, "ids")
    yield Case("ragged", "4096_equal_ids", same)
    yield Case("ragged", "4103_pairs", _unsorted(373, 11, 8))
    yield Case("ragged", "86427_pairs", _unsorted(7857, 11, 8, 257), hardware=True)


def _sorted(make: Inputs, tokens: int, k: int, **widths: int) -> dict[str, Any]:
    """The last quarter of the rows are skipped pairs'. They and their weights are NaN."""
    pairs, live = tokens * k, tokens * k - tokens * k // 4
    places = make.shuffled(pairs).view(tokens, k)
    rows = {name: make.randn(pairs, width) for name, width in widths.items()}
    for matrix in rows.values():
        matrix[live:] = torch.nan
    weights = make.randn(tokens, k, dtype=torch.float32).where(places < live, torch.nan)
    offsets = make.lengths([0, live // 2, live])
    return {**rows, "places": places, "offsets": offsets, "weights": weights}


def moe_combine_cases() -> Iterator[Case]:
    def sizes(tokens: int, k: int, width: int) -> Arguments:
        return lambda make: _sorted(make, tokens, k, rows=width)

    yield from _common_cases(sizes, "rows", "places", "offsets", "weights")


def moe_gate_cases() -> Iterator[Case]:
    def sizes(tokens: int, k: int, width: int) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            given = _sorted(make, tokens, k, rows=2 * width)
            bias = make.randn(len(given["offsets"]), 2 * width)
            return {"rows": given["rows"], "offsets": given["offsets"], "bias": bias, **GPT_OSS}

        return arguments

    yield from _common_cases(sizes, "rows", "offsets", "bias")


def moe_gate_backward_cases() -> Iterator[Case]:
    def sizes(tokens: int, k: int, width: int) -> Arguments:
        return lambda make: _sorted(make, tokens, k, grad=width, gate_up=2 * width)

    def huge(make: Inputs) -> dict[str, Any]:
        pairs = 2**19 + 9
        gate_up = make.randn(pairs, 4096)
        return {
            "grad": gate_up[:, 8:2056],
            "gate_up": gate_up,
            "places": torch.arange(pairs, dtype=torch.int32, device=make.device)[:, None],
            "offsets": make.lengths([pairs]),
            "weights": make.randn(pairs, 1, dtype=torch.float32),
        }

    def last_pairs(given: dict[str, Any]) -> Iterator[Excerpt]:
        end = slice(-2, None)
        cut = {name: given[name][end] for name in ("grad", "gate_up", "weights")}
        outputs = dict.fromkeys(("dgate_up", "weighted", "dweights"), end)
        yield Excerpt({**given, **cut, "places": given["places"][:2]}, outputs)

    yield from _common_cases(sizes, "grad", "gate_up", "places", "offsets", "weights")
    yield Case("huge", "pairs", huge, excerpts=last_pairs)
