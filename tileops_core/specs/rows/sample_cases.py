"""Cases and workloads for `sample`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    OUT_OF_RANGE,
    Arguments,
    Case,
    Check,
    Inputs,
    Known,
    Workload,
    amid_poison,
    column_major,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.rows.sample import Sample

_SPEC = Sample()
_USUAL: dict[str, Any] = {"top_k": 50, "top_p": 0.9}
_INF = math.inf


def draws(
    rows: int, columns: int, change: Callable[[Tensor], Tensor] = lambda x: x * 3, **options: Any
) -> Arguments:
    """A list is a tensor with that pattern. Each draw is moved to the middle of a stretch of 2⁻¹⁰,
    and where it is still near another token's share, to 0: there rounding would decide."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given: dict[str, Any] = {"logits": change(make.randn(rows, columns))}
        for name, value in options.items():
            if isinstance(value, list):
                given[f"row_{name}"] = torch.tensor(value * rows, device=make.device)[:rows]
            else:
                given[name] = value
        uniform = (make.shuffled(max(rows, 1024))[:rows] % 1024 + 0.5) / 1024
        wide = given | {"logits": given["logits"].double()}
        low, high = (
            _SPEC.reference(**_SPEC.named(*_SPEC.split(wide | {"uniform": uniform + shift})))[0]
            for shift in (-1e-6, 1e-6)
        )
        return given | {"uniform": uniform.where(low == high, 0)}

    return arguments


def _exactly(
    name: str, logits: Sequence[float], uniform: float, token: int, **options: Any
) -> Case:
    def arguments(make: Inputs) -> dict[str, Any]:
        tensor = partial(torch.tensor, device=make.device, dtype=torch.float32)
        return {"logits": tensor([logits]), "uniform": tensor([uniform]), **options}

    known = [Known("tokens", token)]
    return Case("extreme", name, arguments, known=known, dtypes=(torch.float32,))


def _crowded(x: Tensor) -> Tensor:
    """Every likely column is a multiple of 1024, and so may fall to one thread."""
    x[:, ::1024] += 12
    return x


def sample_cases() -> Iterator[Case]:
    every = {**_USUAL, "temperature": 0.7, "min_p": 0.02}
    yield Case("basic", "every_option", draws(9, 9001, **every), dtypes=(*HALVES, torch.float32))
    yield Case("basic", "no_option", draws(9, 5000))
    alone: dict[str, Any] = {"top_k": 7, "top_p": 0.6, "min_p": 0.1, "temperature": 0}
    for name, value in alone.items():
        yield Case("basic", name, draws(9, 5000, **{name: value}))
    for columns in (1, 2, 33, 513):
        yield Case("ragged", f"{columns}_columns", draws(5, columns, **_USUAL))
    by_row = draws(
        12,
        6000,
        temperature=[1.0, 0.0, 0.5, 2.0],
        top_k=[0, 1, 40, 3000, 2**40],
        top_p=[1.0, 0.9, 0.3],
        min_p=[0.0, 0.0, 0.0, 0.0, 0.1, 1.0, 0.0],
    )
    yield Case("basic", "by_row", by_row, Check.VALUES | Check.REPEATABILITY)
    yield Case("extreme", "many_ties", draws(6, 9000, torch.round, **_USUAL))
    yield Case("extreme", "all_equal", draws(6, 9000, torch.zeros_like, **_USUAL))
    yield Case("extreme", "flat_top_p", draws(4, 9000, lambda x: x / 4, top_p=0.8))
    yield Case("extreme", "crowded", draws(4, 20000, _crowded, top_k=12, top_p=0.99))
    yield Case("extreme", "negative", draws(6, 4000, lambda x: x * 3 - 40, **_USUAL))
    yield Case(
        "extreme", "mostly_banned", draws(6, 9000, lambda x: x.where(x > 3, -_INF), **_USUAL)
    )
    yield from _known()
    for view in (amid_poison, misaligned, every_other, column_major):
        yield Case("views", view.__name__, viewed(by_row, view, "logits"))
    yield Case("views", "strided_options", viewed(by_row, every_other, *_SPEC.checked))
    yield Case("empty", "no_rows", draws(0, 100, **_USUAL))
    for name, wrong in zip(_SPEC.checked, (1.5, math.nan, -1, 0.0, -0.1), strict=True):
        spoilt = viewed(by_row, partial(torch.full_like, fill_value=wrong), name)
        yield Case("bad_values", name, spoilt, OUT_OF_RANGE)

    first, *later = (draws(n % 7 + 2, n, **_USUAL) for n in (128, 196, 257))
    yield Case("basic", "sizes", first, Check.TRACING, then=later)
    yield Case("basic", "replay", by_row, Check.STREAMS, then=[by_row])
    first, *later = (draws(1 + n % 9, n, top_k=n, top_p=1 / n) for n in range(1, 3000, 411))
    yield Case("basic", "sweep", first, Check.COMPILE_STORM, then=later)
    for name, options in (("usual", _USUAL), ("plain", {}), ("nucleus", {"top_p": 0.5})):
        large = draws(70, 128256, **options)
        yield Case(
            "ragged", f"128256_{name}", large, dtypes=(*HALVES, torch.float32), hardware=True
        )

    def huge(make: Inputs) -> dict[str, Any]:
        uniform = torch.zeros(16800, device=make.device)
        return {"logits": make.randn(16800, 128256), "uniform": uniform, **_USUAL}

    yield Case("huge", "logits", huge, batched=("logits", "uniform"))


def _known() -> Iterator[Case]:
    ten = [0.0] * 10 + [-_INF] * 30
    yield _exactly("last_draw", ten, 1 - 2**-24, 9)
    yield _exactly("draw_of_1", ten, 1, 9)
    yield _exactly("draw_of_0", ten[::-1], 0, 30)
    yield _exactly("draw_on_an_edge", ten[:4], 0.5, 2)
    halves = [math.log(p) for p in (0.5, 0.25, 0.125, 0.125)]
    yield _exactly("top_p_on_an_edge", halves, 0.99, 1, top_p=0.75)
    yield _exactly("top_p_keeps_ties", halves, 0.99, 3, top_p=0.8)
    yield _exactly("top_p_after_top_k", halves, 0.99, 0, top_k=2, top_p=0.6)
    yield _exactly("top_k_keeps_ties", halves, 0.99, 3, top_k=3)
    yield _exactly("top_k_of_0", halves, 0.99, 3, top_k=0)
    yield _exactly("min_p_on_an_edge", halves, 0.99, 1, min_p=0.5)
    yield _exactly("zeros_tie", [0.0, -1.0, -0.0], 0.9, 2, top_k=1)
    yield _exactly("first_largest", [1.0, 5.0, 5.0], 0.9, 1, temperature=0)
    yield _exactly("cold", [3e38, -3e38, 2.9e38], 0.9, 0, temperature=1e-6)
    yield _exactly("infinite", [0.0, _INF, 9.0, _INF], 0.9, 3, **_USUAL)
    yield _exactly("all_banned", [-_INF] * 3, 0.5, -1)
    yield _exactly("nan", [9.0, math.nan, 0.0], 0.5, -1, top_k=1)


def sample_workloads() -> Iterator[Workload]:
    """Ties make the rivals' tokens differ."""
    by_sort, usual = {"PyTorch's sort": _by_sort}, draws(64, 128256, **_USUAL)
    yield Workload("64x128256 k50 p0.9", usual, floor=5, rivals=by_sort)
    wide = viewed(usual, Tensor.float, "logits")
    yield Workload("float32 64x128256 k50 p0.9", wide, rivals={**by_sort, "torch.topk": _by_topk})
    yield Workload("64x128256 p0.9", draws(64, 128256, top_p=0.9), rivals=by_sort)
    yield Workload("host", draws(2, 512, **_USUAL), rivals=by_sort, host=True)


def _by_sort(logits: Tensor, uniform: Tensor, top_p: float, top_k: int | None = None) -> Tensor:
    ranked, order = logits.sort(descending=True)
    return _draw(ranked[:, :top_k], order, uniform, top_p)


def _by_topk(logits: Tensor, uniform: Tensor, top_p: float, top_k: int) -> Tensor:
    return _draw(*logits.topk(top_k), uniform, top_p)


def _draw(ranked: Tensor, order: Tensor, uniform: Tensor, top_p: float) -> Tensor:
    running = ranked.softmax(-1, dtype=torch.float32).cumsum(-1)
    last = (running < top_p).sum(-1, True).clamp(max=ranked.shape[1] - 1)
    chosen = torch.searchsorted(running, uniform[:, None] * running.gather(1, last))
    return order.gather(1, chosen)[:, 0]
