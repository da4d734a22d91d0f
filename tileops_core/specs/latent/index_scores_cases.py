"""Cases and workloads for `index_scores`. FP8 keys come with scales, and the others without."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    OUT_OF_RANGE,
    Case,
    Check,
    Excerpt,
    Inputs,
    Known,
    Workload,
    amid_poison,
    every_other,
    heads_first,
    misaligned,
    viewed,
)
from tileops_core.specs.attention.inputs import first_repeated, replaced
from tileops_core.specs.latent.inputs import causal_indexer, indexer, uneven, with_values

_START, _END = [0, 3, 130, 64, 200], [1, 127, 259, 128, 290]
_ALL = slice(None)
_mixed = partial(indexer, _START, _END, 300)


def index_scores_cases() -> Iterator[Case]:
    for group in (_shapes, _bad_values, _views, _large, _sequences):
        yield from group()


def _shapes() -> Iterator[Case]:
    for heads in (1, 16, 40, 64, 128):
        yield Case("poison", f"fp8_{heads}_heads", _mixed(heads, fp8=True))
    page: int | None
    for page in (1, 16, 48, 64):
        yield Case("poison", f"fp8_pages_of_{page}", _mixed(page=page, fp8=True))
    yield Case("poison", "bounds", _mixed())
    yield Case("poison", "pages_of_64", _mixed(page=64))
    yield Case("ragged", "causal", causal_indexer(67, 257), Check.VALUES | Check.CONFIGS)
    yield Case("ragged", "d32", causal_indexer(37, 111, 16, dim=32))
    yield Case("ragged", "d32_pages_of_16", _mixed(16, 32, page=16))
    yield Case("ragged", "fp8_d48", _mixed(16, 48, fp8=True))
    yield Case("ragged", "one_key", indexer([0], [1], 1))
    yield Case(
        "basic",
        "int64_d256",
        _mixed(16, 256, page=16, index_dtype=torch.int64),
        dtypes=(torch.float16,),
    )
    shared = viewed(
        indexer([0] * 9, range(150, 141, -1), 150, page=64), first_repeated(0), "block_table"
    )
    yield Case("basic", "tokens_share_pages", shared)

    constant = partial(
        with_values, indexer([5] * 3, [296] * 3, 300, fp8=True), k=1.0, k_scale=1.5, weights=-0.25
    )
    outside = [Known("scores", -torch.inf, (_ALL, part)) for part in (slice(5), slice(296, None))]
    for name, q, score in (("constants", 2.0, 1.5 * 64 * -0.25 * 256), ("all_negative", -2.0, 0.0)):
        known = [Known("scores", score, (_ALL, slice(5, 296))), *outside]
        yield Case("basic", name, constant(q=q), known=known)

    never = [Known("scores", -torch.inf, slice(3))]
    for name, page in (("dense", None), ("paged", 64)):
        arguments = indexer([0, 70, 90, 0], [0, 70, 20, 33], 100, page=page)
        yield Case("no_keys", name, arguments, known=never)
        yield Case("empty", f"{name}_no_tokens", indexer([], [], 100, page=page))
        yield Case("empty", f"{name}_no_keys", indexer([0], [0], 0, page=page, fp8=True))


def _bad_values() -> Iterator[Case]:
    for name, page in (("dense", None), ("paged", 16)):
        valid = viewed(indexer([0] * 4, [96] * 4, 96, page=page, fp8=True), amid_poison, "k_scale")
        for bound in ("start", "end"):
            arguments = replaced(valid, bound, _ALL, [-1, 97, 2**31 - 1, -(2**31)])
            yield Case("bad_values", f"{name}_{bound}", arguments, OUT_OF_RANGE)
    stray = replaced(valid, "block_table", (_ALL, 2), [-1, 26, 2**31 - 1, -(2**31)])  # Of 26 pages.
    yield Case("bad_values", "pages", stray, OUT_OF_RANGE)


def _views() -> Iterator[Case]:
    sides = ("weights", "start", "end")
    for view in (amid_poison, misaligned, every_other):
        name = view.__name__
        yield Case("views", name, viewed(_mixed(), view, "q", "k", *sides))
        pool = _mixed(page=16, fp8=True)
        yield Case(
            "views", f"fp8_paged_{name}", viewed(pool, view, "q", "k", "k_scale", "block_table")
        )
    yield Case("views", "q_heads_first", viewed(_mixed(), heads_first, "q"))
    yield Case("views", "stride_0", viewed(_mixed(), first_repeated(0), *sides))


def _large() -> Iterator[Case]:
    for name, arguments in (
        ("fp8_causal_1100", causal_indexer(1100, 9001, fp8=True)),
        ("causal_300_of_160k", causal_indexer(300, 160001)),
        ("fp8_decode", indexer([0] * 64, uneven(64, 20000), 20000, page=64, fp8=True)),
        ("decode_160k", indexer([0] * 3, [160001, 0, 70], 160001, page=64)),
    ):
        yield Case("ragged", name, arguments, Check.VALUES | Check.REPEATABILITY, hardware=True)

    def many_scores(make: Inputs) -> dict[str, Any]:
        tokens, keys = 13200, 163840
        one = indexer([0], [keys], keys, fp8=True)(make)
        return indexer([0] * tokens, [1] * tokens, 1, fp8=True)(make) | {
            "k": one["k"],
            "k_scale": one["k_scale"],
            "end": one["end"].repeat(tokens),
        }

    yield Case("huge", "scores", many_scores, batched=("q", "weights", "start", "end"))
    skipped = 2**31 // (64 * 128)

    def pool(make: Inputs) -> dict[str, Any]:
        given = _mixed(page=64)(make)
        k = given["k"].new_zeros(skipped + len(given["k"]), 64, 128)
        k[skipped:] = given["k"]
        return given | {"k": k, "block_table": given["block_table"] + skipped}

    def last_pages(given: dict[str, Any]) -> list[Excerpt]:
        cut = {"k": given["k"][skipped:], "block_table": given["block_table"] - skipped}
        return [Excerpt(given | cut, {"scores": ...})]

    yield Case("huge", "pool", pool, excerpts=last_pages)


def _sequences() -> Iterator[Case]:
    yield Case("basic", "bounds", _mixed(), Check.REPEATABILITY)
    traced = [
        causal_indexer(tokens, keys, 16, dim=32) for tokens, keys in ((3, 128), (5, 196), (7, 257))
    ]
    yield Case("basic", "sizes", traced[0], Check.TRACING, then=traced[1:])
    for name, page in (("dense", None), ("paged", 64)):
        ends = ([5, 5, 5, 5], [300, 1, 0, 0], [129, 128, 299, 7])
        first, *later = (indexer([0] * 4, end, 300, page=page, fp8=True) for end in ends)
        yield Case("basic", f"replay_{name}", first, Check.STREAMS, then=later)
        first, *later = (
            causal_indexer(1 + keys % 9, 9 + keys, 16, dim=32, page=page and 16)
            for keys in range(1, 301, 37)
        )
        yield Case("basic", f"sweep_{name}", first, Check.COMPILE_STORM, then=later)


def index_scores_workloads() -> Iterator[Workload]:
    tokens, keys, peers = 2048, 16384, {"PyTorch": _torch_index_scores}
    bounds = ([0] * tokens, [keys] * tokens, keys)
    full = indexer(*bounds, fp8=True)
    yield Workload("FP8 2048x16384", full, peers, 700, "TFLOP/s", for_peers=_in_bfloat16, fp8=True)
    yield Workload("2048x16384", indexer(*bounds), peers)
    yield Workload("FP8 causal 4096x4096", causal_indexer(4096, 4096, fp8=True), fp8=True)
    for name, ends in (("64x16384", [keys] * 64), ("ragged 32x0..65536", uneven(32, 65536))):
        step = indexer([0] * len(ends), ends, max(ends), page=64, fp8=True)
        yield Workload(f"FP8 paged decode {name}", step, fp8=True)
    yield Workload("host", indexer([0] * 2, [128] * 2, 128), peers, host=True)


def _in_bfloat16(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {name: arguments[name].bfloat16() for name in "qk"}


def _torch_index_scores(
    q: Tensor, k: Tensor, weights: Tensor, k_scale: Tensor | None, **_: Any
) -> Tensor:
    summed = (weights.to(q.dtype)[:, None] @ (q @ k.T).relu_())[:, 0]
    return summed.float() if k_scale is None else summed * k_scale
