"""Cases for `rope_qk` and `write_rotated_`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tileops_core.cases import (
    HALVES,
    OUT_OF_RANGE,
    Arguments,
    Case,
    Check,
    Inputs,
    amid_poison,
    every_other,
    heads_first,
    misaligned,
    viewed,
)

_TRAINING = Check.VALUES | Check.GRADIENTS


def _heads(
    tokens: Sequence[int], width: int, table: Sequence[int], normed: bool = False, **options: Any
) -> Arguments:
    """No entry of a table repeats another, as the halves of a model's whole table do."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = {"q": make.randn(*tokens, 6, width), "k": make.randn(*tokens, 2, width)}
        angles = make.randn(*table) * 3
        if normed:
            given |= {"q_weight": make.randn(width), "k_weight": make.randn(width)}
        return {**given, "cos": angles.cos(), "sin": angles.sin(), **options}

    return arguments


def rope_qk_cases() -> Iterator[Case]:
    whole = _heads((2, 37), 64, (2, 37, 64), whole=True)
    yield Case("basic", "whole_tables", whole, _TRAINING | Check.REPEATABILITY, HALVES)
    yield Case("basic", "half_tables", _heads((2, 37), 64, (37, 32)), _TRAINING)
    yield Case("basic", "tokens", _heads((5,), 64, (5, 32)))
    for width, offset in ((64, 0.0), (96, 1.0)):
        normed = _heads((2, 37), width, (1, 37, width), True, whole=True, weight_offset=offset)
        yield Case("basic", f"normed_heads_of_{width}", normed, _TRAINING)
    yield Case("ragged", "partly_turned", _heads((2, 9), 64, (2, 9, 48), whole=True), _TRAINING)
    partly = _heads((2, 9), 64, (2, 9, 48), True, whole=True)
    yield Case("ragged", "normed_and_partly_turned", partly)
    yield Case("ragged", "heads_of_10", _heads((2, 9), 10, (2, 9, 10), whole=True))
    for view in (heads_first, amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(whole, view, "q", "k", "sin"))
    yield Case("empty", "no_tokens", _heads((2, 0), 64, (0, 32)), _TRAINING)
    later = [_heads((3, 20), 64, (3, 20, 64), whole=True)]
    yield Case("basic", "sizes", whole, Check.TRACING | Check.COMPILE_STORM, then=later)
    yield Case("basic", "replay", whole, Check.STREAMS, then=[whole] * 2)


def _write(slots: int | Sequence[int], width: int = 64, pairs: int = 32) -> Arguments:
    """Whole numbers and eighths, so that the stored bits do not depend on how they are rounded."""

    def arguments(make: Inputs) -> dict[str, Any]:
        chosen = make.shuffled(80)[:slots] if isinstance(slots, int) else make.lengths(slots)
        count = len(chosen)
        return {
            **{name: make.randn(5, 16, 3, width) for name in ("keys", "values")},
            **{"k": make.integers(1, 9, count, 3, width), "v": make.randn(count, 3, width)},
            "slots": chosen,
            "cos": make.integers(1, 8, count, pairs).float() / 8,
            "sin": make.integers(-8, 8, count, pairs).float() / 8,
        }

    return arguments


def write_rotated_cases() -> Iterator[Case]:
    usual, exact = _write(37), Check.IN_PLACE
    yield Case("basic", "3x64", usual, exact, HALVES)
    yield Case("basic", "skipped", _write([-1, 7, -1, 0, 79]), exact)
    yield Case("ragged", "partly_turned", _write(11, 64, 24), exact)
    yield Case("basic", "int64_slots", viewed(usual, torch.Tensor.long, "slots"), exact)
    for view in (amid_poison, misaligned):
        for names in (("keys", "values"), ("k", "v")):
            yield Case("views", f"{view.__name__}_{names[0]}", viewed(usual, view, *names), exact)
    yield Case("empty", "no_rows", _write(0), exact)
    for slot in (80, -2):
        yield Case("bad_values", f"slot_{slot}", _write([3, slot]), OUT_OF_RANGE)
    yield Case("basic", "sizes", usual, Check.TRACING | Check.COMPILE_STORM, then=[_write(20)])
    yield Case("basic", "replay", usual, Check.STREAMS, then=[usual] * 2)
