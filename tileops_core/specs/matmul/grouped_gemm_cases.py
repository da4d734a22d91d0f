"""Cases and workloads for `grouped_gemm` and its backward.

Kernels choose their tiles by the mean rows in a group: up to 16, up to 64, and more.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    OUT_OF_RANGE,
    Arguments,
    Case,
    Check,
    Excerpt,
    Inputs,
    Known,
    Workload,
    amid_poison,
    backward_only,
    every_other,
    misaligned,
    viewed,
)

_TRAINING = Check.VALUES | Check.GRADIENTS
_FEW, _SOME, _MANY = (0, 1, 8, 3), (70, 0, 17, 64), (259, 0, 5, 128)
_COUNTS = {"few": _FEW, "some": _SOME, "many": _MANY}


def _groups(
    counts: Sequence[int], n: int, k: int, unused: int = 0, index: torch.dtype = torch.int32
) -> Arguments:
    """The `unused` rows past the last group, and each empty group's matrix, hold NaN."""

    def arguments(make: Inputs) -> dict[str, Any]:
        a = make.randn(sum(counts) + unused, k)
        b = make.randn(len(counts), n, k).mul_(max(k, 1) ** -0.5)
        a[sum(counts) :] = torch.nan
        b[[group for group, count in enumerate(counts) if count == 0]] = torch.nan
        return {"a": a, "b": b, "offsets": make.lengths(list(accumulate(counts)), index)}

    return arguments


def _uneven(groups: int, rows: int) -> list[int]:
    """Shares as a router without balancing gives them: from none to several times the mean."""
    generator = torch.Generator().manual_seed(0)
    shares = torch.empty(groups).exponential_(generator=generator)
    picks = torch.multinomial(shares, rows, replacement=True, generator=generator)
    return picks.bincount(minlength=groups).tolist()


def _then_backward(forward: Arguments) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        a, b, offsets = forward(make).values()
        grad = make.randn(len(a), b.shape[1]).masked_fill_(a[:, :1].isnan(), torch.nan)
        return {"grad": grad, "a": a, "offsets": offsets}

    return arguments


def _last_group(arguments: dict[str, Any]) -> Iterator[Excerpt]:
    """For calls whose last group is their last two rows."""
    rows = {name: x[-1 if name == "b" else -2 :] for name, x in arguments.items()}
    rows["offsets"] = arguments["offsets"].new_full((1,), 2)
    yield Excerpt(rows, {"out": slice(-2 if "b" in arguments else -1, None)})


_HUGE_B = _groups([0] * 256 + [2], 2048, 4096)
_HUGE_A = _groups([2**18, 2**18 + 7, 2], 64, 4096)
_HUGE_OUT = _groups([2**18, 2**18 + 7, 2], 4096, 64)


def _bad_offsets() -> Iterator[tuple[str, Arguments]]:
    def replaced(counts: Sequence[int], ends: Sequence[int], index: torch.dtype) -> Arguments:
        valid = _groups(counts, 72, 40)
        return lambda make: valid(make) | {"offsets": make.lengths(ends, index)}

    yield "past_the_rows", replaced(_FEW, [0, 1, 9, 2**31 - 1], torch.int32)
    yield "negative", replaced(_MANY, [-(2**31), 7, -1, 392], torch.int32)
    yield "decreasing", replaced(_MANY, [392, 0, 392, 5], torch.int32)
    yield "past_int32", replaced(_FEW, [2**32 + 1, -(2**40), 9, 2**62], torch.int64)


def _shared() -> Iterator[Case]:
    """The cases whose checks gradients do not reach, so that the backward spec has them too."""
    for name, counts in _COUNTS.items():
        yield Case("ragged", f"{name}_configs", _groups(counts, 136, 200, 3), Check.CONFIGS)
    sizes = [_groups((rows, 0, 200), 72, 40) for rows in (128, 196, 257)]
    yield Case("basic", "sizes", sizes[0], Check.TRACING, then=sizes[1:])
    replays = [_groups(counts, 72, 88, 392 - sum(counts)) for counts in (_MANY, _FEW, (0,) * 4)]
    yield Case("basic", "replay", replays[0], Check.STREAMS, then=replays[1:])
    sweep = [_groups((rows, 2), 64, 64) for rows in range(2, 301, 37)]
    sweep += [_groups((5,) * groups, 64, 64) for groups in range(1, 10)]
    yield Case("basic", "sweep", _groups((1, 0), 64, 64), Check.COMPILE_STORM, then=sweep)


def grouped_gemm_cases() -> Iterator[Case]:
    yield from _shared()
    for name, counts in _COUNTS.items():
        dtypes = HALVES if counts is _MANY else HALVES[:1]
        yield Case("basic", name, _groups(counts, 136, 72), _TRAINING, dtypes)
        yield Case("ragged", f"{name}_111x50", _groups(counts, 111, 50), _TRAINING)
        zeros = [Known("out", 0.0, slice(sum(counts), None))]
        spare = _groups(counts, 72, 40, unused=sum(counts) // 2)
        yield Case("poison", f"{name}_unused_rows", spare, _TRAINING, known=zeros)
    yield Case("ragged", "wide", _groups(_MANY, 264, 328), _TRAINING | Check.REPEATABILITY)
    yield Case("ragged", "one_group", _groups([131], 72, 40), _TRAINING)
    yield Case("ragged", "one_element", _groups([1], 1, 1), _TRAINING)
    yield Case("ragged", "overloaded", _groups([0] * 20 + [150, 0, 1], 72, 40), _TRAINING)
    yield Case("ragged", "300_groups", _groups([1, *[0] * 58, 2] * 5, 8, 16), _TRAINING)
    yield Case("ragged", "int64_offsets", _groups(_FEW, 72, 40, 2, torch.int64), _TRAINING)

    def spoiled(a: Tensor) -> Tensor:
        a[259:264] = torch.nan
        return a

    one_bad = viewed(_groups(_MANY, 72, 40), spoiled, "a")
    yield Case("poison", "one_group", one_bad, gives_nan=True)

    zero = [Known("out", 0.0)]
    yield Case("empty", "no_rows", _groups([0, 0], 16, 32), _TRAINING)
    yield Case("empty", "no_groups", _groups([], 16, 32, 5), _TRAINING, known=zero)
    yield Case("empty", "empty_groups", _groups([0] * 3, 16, 32, 5), _TRAINING, known=zero)
    yield Case("empty", "no_columns", _groups(_FEW, 0, 32), _TRAINING)
    yield Case("empty", "no_depth", _groups(_FEW, 16, 0), _TRAINING, known=zero)

    def transposed(tensor: Tensor) -> Tensor:
        return tensor.mT.contiguous().mT

    many = _groups(_MANY, 72, 88)
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(many, view, "a", "b", "offsets"), _TRAINING)
    yield Case("views", "transposed", viewed(many, transposed, "a", "b"), _TRAINING)
    narrow = viewed(_groups(_FEW, 72, 50), lambda t: amid_poison(t, 7), "a", "b")
    yield Case("poison", "past_k", narrow, _TRAINING)
    yield Case("views", "one_matrix", viewed(many, lambda b: b[:1].expand_as(b), "b"))

    for name, bad in _bad_offsets():
        yield Case("bad_values", name, bad, OUT_OF_RANGE)
    for groups, rows, n, k in ((128, 8200, 1536, 2048), (256, 300, 520, 1032), (8, 7857, 111, 50)):
        layer = _groups(_uneven(groups, rows), n, k, 70)
        checks = _TRAINING | Check.REPEATABILITY
        yield Case("ragged", f"{groups}_groups_{rows}x{n}x{k}", layer, checks, hardware=True)
    yield Case("ragged", "3000_groups", _groups(_uneven(3000, 9000), 72, 40), hardware=True)
    for name, huge in (("a", _HUGE_A), ("b", _HUGE_B), ("out", _HUGE_OUT)):
        yield Case("huge", name, huge, excerpts=_last_group)


def grouped_gemm_backward_cases() -> Iterator[Case]:
    yield from backward_only(_shared(), _then_backward)
    zero = [Known("out", 0.0, 1)]
    yield Case("poison", "unused_rows", _then_backward(_groups(_MANY, 72, 40, 9)), known=zero)

    def spoiled(tensor: Tensor) -> Tensor:
        tensor[259:264] = torch.nan
        return tensor

    one_bad = viewed(_then_backward(_groups(_MANY, 72, 40)), spoiled, "grad", "a")
    yield Case("poison", "one_group", one_bad, gives_nan=True)
    for name, bad in _bad_offsets():
        yield Case("bad_values", name, _then_backward(bad), Check.CONTAINMENT)
    for name, huge in (("a", _HUGE_A), ("out", _HUGE_B), ("grad", _HUGE_OUT)):
        yield Case("huge", name, _then_backward(huge), excerpts=_last_group)


def grouped_gemm_workloads() -> Iterator[Workload]:
    def experts(rows: int, groups: int, n: int, k: int) -> Arguments:
        return lambda make: {
            "a": make.randn(rows, k),
            "b": make.randn(groups, n, k),
            "offsets": make.lengths(list(accumulate(_uneven(groups, rows)))),
        }

    peers = {"_grouped_mm": lambda a, b, offsets: torch._grouped_mm(a, b.mT, offsets)}
    prefill = experts(32768, 128, 1536, 2048)
    yield Workload("128 groups, 32768x1536x2048", prefill, peers, floor=1.05)
    yield Workload("128 groups, 256x1536x2048", experts(256, 128, 1536, 2048), peers)
    yield Workload("backward, 128 groups, 32768x1536x2048", prefill, peers, backward=True)
    yield Workload("host", experts(16, 4, 256, 256), peers, host=True)
