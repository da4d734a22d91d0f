"""Cases and workloads for `topk_indices`, whose results must be exact."""

from collections.abc import Callable, Iterator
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
    Known,
    Workload,
    amid_poison,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.attention.inputs import first_repeated, replaced

_ALL = slice(None)
_Case = partial(Case, dtypes=(torch.float32,))


def scores(
    rows: int,
    columns: int,
    k: int,
    change: Callable[[Tensor], Tensor] = lambda random: random,
    page: int | None = None,
    index_dtype: torch.dtype = torch.int32,
) -> Arguments:
    """`change` makes the scores from normal ones."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = {"scores": change(make.randn(rows, columns, dtype=torch.float32)), "k": k}
        if page is None:
            return given
        pages = -(-columns // page)
        table = make.shuffled(rows * pages, index_dtype).view(rows, pages)
        return given | {"block_table": table, "page_size": page}

    return arguments


def crowded(random: Tensor) -> Tensor:
    """Distinct values within [1, 1.01), for rows up to 80,000: neighbours in float32."""
    return 1 + random.argsort().float() * torch.finfo(torch.float32).eps


def _ragged(random: Tensor) -> Tensor:
    """Rows end at lengths from 0 to nearly all."""
    rows, columns = random.shape
    ends = torch.linspace(0, 0.999, rows, device=random.device) ** 3 * columns
    return random.where(torch.arange(columns, device=random.device) < ends[:, None], -torch.inf)


def _special(random: Tensor) -> Tensor:
    limits = torch.finfo(torch.float32)
    kinds = [0.0, -0.0, 1e-45, -1e-45, limits.tiny, limits.max, limits.min, torch.inf, -torch.inf]
    values = random.new_tensor([*kinds, torch.nan, torch.nan])
    values.view(torch.int32)[-1] = -1  # A NaN with its sign set.
    return values[random.argsort() % len(values)]


def _columns(*parts: range | list[int]) -> list[Known]:
    return [Known("indices", lambda _: torch.tensor([i for part in parts for i in part]))]


def topk_indices_cases() -> Iterator[Case]:
    for group in (_values, _pages, _large, _sequences):
        yield from group()


def _values() -> Iterator[Case]:
    for rows, columns, k in ((3, 1000, 64), (5, 111, 1), (2, 4099, 2048), (3, 257, 256), (1, 1, 1)):
        yield _Case("ragged", f"{rows}x{columns}_k{k}", scores(rows, columns, k))
    yield _Case("ragged", "configs", scores(3, 5000, 100), Check.CONFIGS)
    yield _Case("ragged", "k_is_the_row", scores(2, 70, 70), known=_columns(range(70)))
    yield _Case(
        "ragged", "k_above_the_row", scores(2, 70, 200), known=_columns(range(70), [-1] * 130)
    )
    yield _Case("ragged", "fewer_than_k_finite", scores(9, 3000, 300, _ragged))
    rising = scores(2, 3000, 100, lambda x: torch.ones_like(x).cumsum(1) - 2950)
    yield _Case("basic", "rising", rising, known=_columns(range(2900, 3000)))

    yield _Case("extreme", "crowded", scores(2, 20000, 2048, crowded))
    yield _Case("extreme", "crowded_negative", scores(2, 5000, 300, lambda x: -crowded(x)))
    equal = scores(2, 20000, 2048, torch.ones_like)
    yield _Case("extreme", "all_equal", equal, known=_columns(range(2048)))
    zeros = scores(2, 999, 500, lambda x: x * 0)
    yield _Case("extreme", "signed_zeros", zeros, known=_columns(range(500)))
    yield _Case("extreme", "many_ties", scores(3, 5000, 700, torch.round))
    for k in (50, 350, 450, 650, 750, 1000):  # Each kind of value has 100 columns.
        yield _Case("extreme", f"special_values_k{k}", scores(2, 1100, k, _special))

    for name, value in (("all_masked", -torch.inf), ("all_nan", torch.nan)):
        arguments = scores(2, 300, 20, partial(torch.full_like, fill_value=value))
        yield _Case("no_keys", name, arguments, known=[Known("indices", -1)])
    yield _Case("empty", "no_rows", scores(0, 300, 20))
    yield _Case("empty", "no_columns", scores(2, 0, 20, page=16), known=[Known("indices", -1)])

    def amid_infinity(x: Tensor) -> Tensor:
        """A stray NaN would be ignored, but this would be picked."""
        return torch.nn.functional.pad(x, (8, 9, 1, 1), value=torch.inf)[1:-1, 8:-9]

    yield _Case("poison", "amid_infinity", scores(3, 303, 64, amid_infinity))
    for view in (amid_poison, misaligned, every_other, first_repeated(0)):
        name = "stride_0" if view.__name__ == "view" else view.__name__
        yield _Case(
            "views", name, viewed(scores(3, 304, 64, page=16), view, "scores", "block_table")
        )


def _pages() -> Iterator[Case]:
    for page in (1, 16, 48, 64):
        yield _Case("ragged", f"pages_of_{page}", scores(5, 1000, 130, _ragged, page))
    yield _Case("basic", "int64", scores(3, 300, 64, page=16, index_dtype=torch.int64))
    tiny = replaced(scores(1, 5, 6, page=2), "block_table", 0, [7, -1, 2])
    yield _Case("bad_values", "missing_page", tiny, OUT_OF_RANGE)
    valid = scores(2, 300, 200, page=16)
    negative = replaced(valid, "block_table", (_ALL, 3), [-2, -(2**31)])
    yield _Case("bad_values", "negative_pages", negative, OUT_OF_RANGE)
    beyond = replaced(valid, "block_table", (_ALL, 3), [2**27, 2**31 - 1])
    yield _Case("bad_values", "slots_past_int32", beyond, OUT_OF_RANGE)


def _large() -> Iterator[Case]:
    for name, arguments in (
        ("300x32768", scores(300, 32768, 2048)),
        ("1x163840", scores(1, 163840, 2048)),
        ("40x160001_ragged", scores(40, 160001, 2048, _ragged, 64)),
        ("3x160000_crowded", scores(3, 160000, 2048, lambda x: 1 + x.abs() * 1e-3)),
        ("3x160000_many_ties", scores(3, 160000, 2048, torch.round)),
        ("3x160000_all_equal", scores(3, 160000, 2048, torch.ones_like)),
        ("5x70001_k40000", scores(5, 70001, 40000)),
        ("70001x100", scores(70001, 100, 7)),
    ):
        yield _Case("ragged", name, arguments, Check.VALUES | Check.REPEATABILITY, hardware=True)
    yield _Case("huge", "scores", scores(13200, 163840, 2048), batched=("scores",))


def _sequences() -> Iterator[Case]:
    yield _Case("basic", "many_ties", scores(3, 5000, 700, torch.round), Check.REPEATABILITY)
    for name, page in (("sizes", None), ("paged_sizes", 16)):
        first, *later = (scores(n % 7 + 2, n, 150, page=page) for n in (128, 196, 257))
        yield _Case("basic", name, first, Check.TRACING, then=later)
    first, *later = (scores(4, 5000, 300, change, 64) for change in (crowded, _ragged, torch.round))
    yield _Case("basic", "replay", first, Check.STREAMS, then=later)
    first, *later = (scores(1 + n % 9, n, 64) for n in range(1, 3000, 211))
    yield _Case("basic", "sweep", first, Check.COMPILE_STORM, then=later)


def topk_indices_workloads() -> Iterator[Workload]:
    shared: dict[str, Any] = {"peers": {"torch.topk": _torch_topk}, "compared": _picked_scores}
    yield Workload("2048x32768 k2048", scores(2048, 32768, 2048), floor=2, **shared)
    yield Workload("crowded 2048x32768 k2048", scores(2048, 32768, 2048, crowded), **shared)
    yield Workload("512x163840 k2048", scores(512, 163840, 2048), **shared)
    yield Workload("4x163840 k2048", scores(4, 163840, 2048), **shared)
    yield Workload("host", scores(2, 512, 64), host=True, **shared)


def _torch_topk(scores: Tensor, k: int) -> Tensor:
    return scores.topk(k, sorted=False).indices


def _picked_scores(arguments: dict[str, Any], indices: Tensor) -> Tensor:
    """Their bits, in order: `torch.topk` has its own order and its own way with ties."""
    given: Tensor = arguments["scores"]
    picked = given.gather(1, indices.long().clamp(0, given.shape[1] - 1))
    return picked.sort().values.view(torch.int32)
