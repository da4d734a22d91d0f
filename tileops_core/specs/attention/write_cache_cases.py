"""Cases and workloads for `write_cache_`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    OUT_OF_RANGE,
    Arguments,
    Case,
    Check,
    Inputs,
    Workload,
    amid_poison,
    every_other,
    heads_first,
    misaligned,
    viewed,
)
from tileops_core.checks import FP8


def write_cache_cases() -> Iterator[Case]:
    small = _sizes(5, 16, 37, (3, 64))
    exact = Check.IN_PLACE
    yield Case("basic", "3x64", small, exact | Check.CONFIGS, (torch.bfloat16, torch.float32))
    for page in (1, 48):
        yield Case("ragged", f"pages_of_{page}", _sizes(7, page, 6, (8, 128)), exact)
    for row in ((576,), (), (3, 5), (2, 3, 8), (1, 7000)):
        name = "x".join(map(str, row)) or "scalars"
        yield Case("ragged", f"rows_of_{name}", _sizes(3, 7, 11, row), exact)
    for name, dtype, width in (("packed", torch.uint8, 656), ("fp8", FP8, 128)):
        codes = viewed(_sizes(3, 7, 11, (width,)), partial(_as_codes, dtype), "cache", "values")
        yield Case("basic", f"{name}_rows", codes, exact)
    for name, shape in (("unscaled", None), ("one_scale", ()), ("a_scale_for_each_head", (3,))):
        yield Case("basic", f"to_fp8_{name}", _quantising(small, shape), exact)
    strided = viewed(_quantising(small, (3,)), every_other, "cache", "scale")
    yield Case("views", "to_fp8_every_other", strided, exact)
    yield Case("ragged", "70001_rows", _sizes(5000, 16, 70001, (2, 64)), exact, hardware=True)
    yield Case("basic", "skipped", _sizes(2, 4, [-1, 7, -1, 0, -1]), exact)
    yield Case("empty", "no_rows", _sizes(2, 4, 0), exact)
    yield Case("empty", "no_pages", _sizes(0, 4, [-1]), exact)
    for slots, index in (
        ([8, 3], torch.int32),
        ([-2, 3], torch.int32),
        ([2**31 - 1, 3, -(2**31)], torch.int32),
        ([2**32 + 1, 3, -(2**32) + 5], torch.int64),
    ):
        arguments = viewed(_sizes(2, 4, slots, index=index), amid_poison, "cache")
        yield Case("bad_values", f"slot_{slots[0]}", arguments, OUT_OF_RANGE)
    for name, slots in (("few", [3, 5, 3]), ("many", [*range(300), 7])):
        yield Case(
            "bad_values", f"repeat_among_{name}", _sizes(80, 4, slots, (2, 16)), OUT_OF_RANGE
        )
    for view in (heads_first, amid_poison, misaligned, every_other):
        for name in ("cache", "values"):
            yield Case("views", f"{view.__name__}_{name}", viewed(small, view, name), exact)
    for view in (misaligned, every_other):
        yield Case("views", f"{view.__name__}_slots", viewed(small, view, "slots"), exact)
    one_half = viewed(small, lambda cache: torch.stack([cache, cache], 1)[:, 1], "cache")
    yield Case("views", "half_of_a_pool", one_half, exact)
    boxed = viewed(_sizes(3, 7, 11, (2, 3, 8)), amid_poison, "cache")
    yield Case("views", "rows_that_do_not_flatten", boxed, exact)
    crossed = viewed(_sizes(3, 7, 11, (2, 3, 8)), _rows_last, "cache")
    yield Case("views", "a_page_inside_its_rows", crossed, exact)
    last = 131100 * 16 - 1
    yield Case("huge", "pool", _sizes(131100, 16, [last, 0, last - 17]), exact)
    yield Case("basic", "sizes", small, Check.TRACING, then=[_sizes(7, 9, 20, (4, 32))])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small] * 2)
    sweep = [_sizes(1 + count, 1 + count % 7, count, (3, 64)) for count in (1, 2, 17, 64, 300)]
    yield Case("basic", "sweep", small, Check.COMPILE_STORM, then=sweep)


def write_cache_workloads() -> Iterator[Workload]:
    peers = {"PyTorch": _index_copy}
    yield Workload("65536 rows of 8x128", _sizes(2048, 64, 65536, index=torch.int64), peers)
    yield Workload("host", _sizes(16, 64, 16, index=torch.int64), peers, host=True)


def _index_copy(cache: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    cache.flatten(0, 1).index_copy_(0, slots, values)
    return cache


def _sizes(
    pages: int,
    page: int,
    slots: int | Sequence[int],
    row: tuple[int, ...] = (8, 128),
    index: torch.dtype = torch.int32,
) -> Arguments:
    """`slots` lists them, or says how many to draw."""

    def arguments(make: Inputs) -> dict[str, Any]:
        if isinstance(slots, int):
            chosen = make.shuffled(pages * page, index)[:slots]
        else:
            chosen = make.lengths(slots, index)
        cache, values = make.randn(pages, page, *row), make.randn(len(chosen), *row)
        return {"cache": cache, "values": values, "slots": chosen}

    return arguments


def _quantising(base: Arguments, scale_shape: tuple[int, ...] | None) -> Arguments:
    """Some values are past FP8's range, and one is infinite."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = base(make)
        values = given["values"] ** 3 * 50
        values[0, 0, 0] = -torch.inf
        if scale_shape is not None:
            given["scale"] = 0.3 + make.randn(*scale_shape, dtype=torch.float32).abs()
        return given | {"cache": given["cache"].to(FP8), "values": values}

    return arguments


def _as_codes(dtype: torch.dtype, random: Tensor) -> Tensor:
    return (random * 100).long().to(torch.uint8).view(dtype)


def _rows_last(cache: Tensor) -> Tensor:
    """A copy in which a page's rows lie next to each other, channel by channel."""
    return cache.movedim(1, -1).contiguous().movedim(-1, 1)
