"""Cases and workloads for `sparse_mla` and its backward. Every unselected row is NaN."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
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
    heads_first,
    misaligned,
    viewed,
)
from tileops_core.specs.attention.inputs import first_repeated, for_backward
from tileops_core.specs.attention.peers import flash_mla
from tileops_core.specs.latent.inputs import SMALL, sparse, with_values
from tileops_core.specs.latent.packing import WIDTH, packed
from tileops_core.specs.latent.peers import attend
from tileops_core.specs.latent.sparse_mla import SparseMLA

_TRAINING = Check.VALUES | Check.GRADIENTS
_OUTPUTS = ("out", "lse")
_ALL = slice(None)


def sparse_mla_cases() -> Iterator[Case]:
    for group in (_shapes, _nothing, _bad_values, _views, _many_heads, _large, _sequences):
        yield from group()


def _set(index: Any, values: int | Sequence[int]) -> Callable[[Tensor], None]:
    def edit(indices: Tensor) -> None:
        indices[index] = indices.new_tensor(values)

    return edit


def _no_rows(tokens: int | slice) -> list[Known]:
    return [Known("out", 0.0, tokens), Known("lse", -torch.inf, (_ALL, tokens))]


def _shapes() -> Iterator[Case]:
    for heads, k in ((1, 130), (16, 64), (40, 37), (64, 129), (128, 70)):
        yield Case("poison", f"{heads}_heads_k{k}", sparse(3, 200, k, heads), _TRAINING)
    for heads, k in ((1, 37), (16, 200), (128, 130)):
        yield Case("poison", f"packed_{heads}_heads", sparse(2, 300, k, heads, pack=True))
    yield Case("poison", "packed", sparse(2, 300, 330, pack=True), dtypes=(torch.float16,))
    yield Case("ragged", "w48", sparse(37, 100, 24, 4, SMALL), _TRAINING)
    yield Case("ragged", "w48_one_token", sparse(1, 1500, 1100, 4, SMALL), _TRAINING)
    yield Case("ragged", "33_heads", sparse(2, 99, 65, 33), _TRAINING)
    yield Case("ragged", "k1", sparse(5, 30, 1, holes=False))
    yield Case("ragged", "k_above_the_rows", sparse(2, 20, 150), _TRAINING)
    yield Case("ragged", "configs", sparse(2, 300, 150), Check.CONFIGS)
    for unused in _OUTPUTS:
        yield Case(
            "basic", f"unused_{unused}", sparse(3, 99, 40), Check.GRADIENTS, unused=(unused,)
        )
    repeats = sparse(3, 99, 80, edit=_set((_ALL, slice(0, None, 3)), 7))
    yield Case("basic", "repeated_index", repeats, _TRAINING)
    yield Case("basic", "negative_scale", sparse(2, 99, 70, scale=-0.1), _TRAINING)
    yield Case("extreme", "huge_logits", sparse(2, 300, 200, scale=40.0))
    # Cut to 32 bits, these would name the first row, which is NaN.
    wide = sparse(3, 99, 40, index_dtype=torch.int64, edit=_set((0, slice(2)), [2**32, -(2**32)]))
    yield Case("bad_values", "int64", wide, _TRAINING, (torch.float16,))

    counted = sparse(2, 400, 296, holes=False, scale=0.0, edit=_set((1, slice(100)), 5))
    yield Case("ragged", "count_rows", counted, known=[Known("lse", math.log(296))])
    ones = with_values(sparse(2, 400, 296), kv=1.0)
    yield Case("ragged", "values_of_1", ones, known=[Known("out", 1.0)])


def _nothing() -> Iterator[Case]:
    def late(indices: Tensor) -> None:
        indices[0], indices[1, :64], indices[2, :-2], indices[2, -2:] = -1, -1, -1, 3

    for heads in (16, 128):
        arguments = sparse(3, 200, 140, heads, edit=late)
        yield Case("no_keys", f"late_or_never_{heads}", arguments, _TRAINING, known=_no_rows(0))
    yield Case("no_keys", "packed", sparse(3, 200, 140, pack=True, edit=late), known=_no_rows(0))
    for name, arguments in (
        ("every_token", sparse(2, 9, 70, edit=_set(..., -1))),
        ("k0", sparse(2, 9, 0)),
        ("empty_kv", sparse(2, 0, 8)),
    ):
        yield Case("no_keys", name, arguments, _TRAINING, known=_no_rows(_ALL))
    yield Case("empty", "no_tokens", sparse(0, 9, 4), _TRAINING)
    yield Case("empty", "packed_no_tokens", sparse(0, 9, 4, pack=True))


def _bad_values() -> Iterator[Case]:
    stray = _set((_ALL, slice(5)), [99, -2, 2**31 - 1, -(2**31), 100])
    for heads in (16, 128):
        arguments = viewed(sparse(2, 99, 70, heads, edit=stray), amid_poison, "kv")
        yield Case("bad_values", f"{heads}_heads", arguments, _TRAINING)
    arguments = sparse(2, 99, 70, pack=True, edit=stray)
    yield Case("bad_values", "packed", arguments)


def _views() -> Iterator[Case]:
    base, packed = sparse(3, 99, 40), sparse(2, 99, 40, pack=True)
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(base, view, "q", "kv", "indices"), _TRAINING)
        yield Case("views", f"packed_{view.__name__}", viewed(packed, view, "kv"))
    yield Case("views", "q_heads_first", viewed(base, heads_first, "q"), _TRAINING)
    yield Case("views", "shared_indices", viewed(base, first_repeated(0), "indices"), _TRAINING)


def _many_heads() -> Iterator[Case]:
    """On Hopper, over 16 heads take another program."""
    case, base = partial(Case, hardware=True), sparse(3, 99, 40, 40)
    for view in (amid_poison, heads_first):
        yield case("views", f"40_heads_{view.__name__}", viewed(base, view, "q"))
    yield case("extreme", "huge_logits_40_heads", sparse(2, 300, 200, 40, scale=40.0))
    stray = _set((0, slice(2)), [2**32, -(2**32)])
    wide = sparse(3, 999, 400, 17, index_dtype=torch.int64, edit=stray)
    yield case("bad_values", "int64_17_heads", wide, dtypes=(torch.float16,))


def _large() -> Iterator[Case]:
    def shrinking(indices: Tensor) -> None:
        for token, row in enumerate(indices):
            row[token * 677 % 2049 :] = -1

    for name, arguments in (
        ("one_token", sparse(1, 160000, 2048, 128)),
        ("7_tokens_16_heads", sparse(7, 8192, 2048)),
        ("40_tokens_k2048", sparse(40, 8192, 2048, 128, edit=shrinking)),
        ("300_tokens_40_heads", sparse(300, 1000, 257, 40)),
        ("700_tokens_11_heads", sparse(700, 1000, 257, 11)),
    ):
        yield Case("ragged", name, arguments, _TRAINING, hardware=True)
    for tokens, heads in ((2, 128), (150, 128), (33, 16)):
        arguments = sparse(tokens, 20000, 2048, heads, pack=True, edit=shrinking)
        checks = Check.VALUES | Check.REPEATABILITY
        yield Case("ragged", f"packed_{tokens}_tokens_k2048", arguments, checks, hardware=True)
    for name, heads, pack in (
        ("pool", 128, False),
        ("pool_16_heads", 16, False),
        ("packed_pool", 128, True),
    ):
        arguments = _at_the_end(sparse(3, 99, 70, heads, pack=pack))
        yield Case("huge", name, arguments, excerpts=_last_rows)

    def many_tokens(make: Inputs) -> dict[str, Any]:
        tokens = 2**31 // (128 * 512) + 9
        return sparse(tokens, 99, 16, 1)(make) | {"q": make.randn(tokens, 128, 576)}

    def last_tokens(given: dict[str, Any]) -> list[Excerpt]:
        end = slice(-2, None)
        cut = {name: given[name][end] for name in ("q", "indices")}
        return [Excerpt(given | cut, {"out": end, "lse": (_ALL, end)})]

    yield Case("huge", "tokens", many_tokens, excerpts=last_tokens)


_HUGE_ROWS = 2**31 // 576 + 9


def _at_the_end(small: Arguments) -> Arguments:
    """The same call, with its rows behind 2³¹ elements of zeros."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = small(make)
        rows, indices = given["kv"], given["indices"]
        kv = rows.new_zeros(_HUGE_ROWS + len(rows), rows.shape[1])
        kv[_HUGE_ROWS:] = rows
        return given | {"kv": kv, "indices": (indices + _HUGE_ROWS).where(indices >= 0, -1)}

    return arguments


def _last_rows(given: dict[str, Any]) -> list[Excerpt]:
    end = slice(_HUGE_ROWS, None)
    cut = {"kv": given["kv"][end], "indices": given["indices"] - _HUGE_ROWS}
    return [Excerpt(given | cut, {"out": ..., "lse": ..., "dq": ..., "dkv": end})]


def _sequences() -> Iterator[Case]:
    yield Case("basic", "forward", sparse(2, 700, 600), Check.REPEATABILITY, unused=_OUTPUTS)
    traced = [sparse(tokens, rows, k, 4, SMALL) for tokens, rows, k in ((3, 128, 24), (5, 196, 40))]
    traced = [viewed(call, heads_first, "q") for call in traced]
    yield Case("basic", "sizes", traced[0], Check.TRACING, then=traced[1:])
    call = partial(sparse, 4, 300, 130, 128)
    later = [call(edit=_set(slice(2), -1)), call(holes=False)]
    yield Case("basic", "replay", call(), Check.STREAMS, then=later)
    for name, stride in (("sweep", 59), ("full_sweep", 1)):
        first, *later = (
            sparse(1 + rows % 9, 20 + rows, 8 + rows % 70, 4, SMALL, scale=1 / (7 + rows))
            for rows in range(1, 301, stride)
        )
        yield Case("basic", name, first, Check.COMPILE_STORM, then=later, hardware=stride == 1)


def sparse_mla_backward_cases() -> Iterator[Case]:
    after = partial(for_backward, SparseMLA(), grad_lse=True)
    yield from backward_only(sparse_mla_cases(), after)
    base = after(sparse(3, 99, 40))
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(base, view, "grad", "out", "lse", "grad_lse"))
    # A write for index -1 would land on the last row, or just before the first.
    ends = [Known("dkv", 0.0, 0), Known("dkv", 0.0, -1)]
    yield Case("poison", "unselected_rows", base, known=ends)
    yield Case("empty", "no_tokens", after(sparse(0, 9, 4)), known=[Known("dkv", 0.0)])
    yield Case("huge", "pool", _at_the_end(base), excerpts=_last_rows)


def sparse_mla_workloads() -> Iterator[Workload]:
    prefill = sparse(2048, 8192, 2048, 128, holes=False)
    yield Workload("2048x8192 k2048 H128", prefill, floor=500, floor_unit="TFLOP/s")
    few_heads = sparse(2048, 8192, 2048, 16, holes=False)
    yield Workload("2048x8192 k2048 H16", few_heads, floor=219, floor_unit="TFLOP/s")
    yield Workload(
        "backward 2048x8192 k2048 H128", prefill, floor=267, floor_unit="TFLOP/s", backward=True
    )
    few_tokens = sparse(8, 65536, 2048, 64, holes=False, pack=True)
    for name, arguments, times in (
        ("prefill H128", prefill, (1775, 1753)),
        ("prefill H64", sparse(2048, 8192, 2048, 64, holes=False), (918, 905)),
        ("FP8 decode 8 k2048 H64", few_tokens, (26.0, 25.2)),
    ):
        yield Workload(name, arguments, floor=0.93, recorded=flash_mla(*times))
    yield Workload("decode 128x2 k2048 H128", _sparse_decode)

    def fp8_decode(make: Inputs) -> dict[str, Any]:
        given = _sparse_decode(make)
        return given | {"kv": packed(given["kv"])}

    yield Workload("FP8 decode 128x2 k2048 H128", fp8_decode)
    yield Workload(
        "host", sparse(2, 99, 64, holes=False), {"PyTorch": _gather_and_attend}, host=True
    )


def _sparse_decode(make: Inputs) -> dict[str, Any]:
    """Two tokens of each of 128 sequences, which have 8192 rows each."""
    given = sparse(256, 8192, 2048, 128, holes=False)(make)
    first_rows = torch.arange(256, dtype=torch.int32, device=make.device) // 2 * 8192
    indices = given["indices"].sort().values + first_rows[:, None]
    return given | {"kv": make.randn(128 * 8192, WIDTH), "indices": indices}


def _gather_and_attend(q: Tensor, kv: Tensor, indices: Tensor, **options: Any) -> Tensor:
    return attend(q[:, None], kv[indices], **options)[:, 0]
