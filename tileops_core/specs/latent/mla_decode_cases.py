"""Cases and workloads for `mla_decode`. Most are paged, at DeepSeek's widths, with 16 heads."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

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
from tileops_core.specs.attention.inputs import first_repeated, no_keys, replaced
from tileops_core.specs.attention.peers import flash_mla
from tileops_core.specs.latent.inputs import SMALL, decode, uneven, with_values
from tileops_core.specs.latent.peers import attend

_RAGGED = (1, 63, 127, 129, 1000)
_ALL = slice(None)


def mla_decode_cases() -> Iterator[Case]:
    for group in (_shapes, _nothing, _bad_values, _views, _many_heads, _large, _sequences):
        yield from group()


def _shapes() -> Iterator[Case]:
    for heads, queries, page in ((1, 4, 1), (16, 1, 16), (40, 3, 48), (64, 1, 64), (128, 2, 64)):
        arguments = decode(queries, [4, 65, 200], heads, page)
        yield Case("poison", f"{heads}_heads_{queries}_queries_pages_of_{page}", arguments)
    for page in (1, 16, 48):
        yield Case(
            "ragged", f"reversed_pages_of_{page}", decode(1, _RAGGED, 16, page, reverse=True)
        )
    yield Case("poison", "three_tiles_pages_of_128", decode(3, [4, 190], 50, 128))
    yield Case("poison", "dense", decode(1, [1, 37, 129], page=None, keys=140))
    yield Case("poison", "dense_128_heads", decode(2, [2, 131], 128, None, keys=140))
    yield Case("basic", "not_causal", decode(3, [2, 66], 40, causal=False))
    yield Case("basic", "negative_scale", decode(1, [90], scale=-0.1))
    wide = decode(1, [70, 9], index_dtype=torch.int64)
    yield Case("basic", "int64", wide, dtypes=(torch.float16,))
    # Cut to 32 bits, this would name the pool's first page, which is NaN.
    wide = replaced(wide, "block_table", (0, slice(1)), [2**32])
    yield Case("bad_values", "page_past_32_bits", wide, OUT_OF_RANGE, (torch.float16,))
    for queries in (1, 3, 16):
        yield Case("ragged", f"w48_{queries}_queries", decode(queries, _RAGGED, 4, 16, SMALL))
    yield Case("ragged", "configs", decode(1, [1, 129, 530]), Check.CONFIGS)
    yield Case("extreme", "huge_logits", decode(1, [300, 70], scale=40.0))

    counts = torch.tensor([[997, 998, 999, 1000], [0, 0, 1, 2]], dtype=torch.float64)
    known = [Known("lse", lambda _: counts.log()[:, None])]
    yield Case("ragged", "count_keys", decode(4, [1000, 2], 4, 48, scale=0.0), known=known)
    ones = with_values(decode(1, [296, 1]), cache=1.0)
    yield Case("ragged", "values_of_1", ones, known=[Known("out", 1.0)])


def _nothing() -> Iterator[Case]:
    yield Case("no_keys", "one_sequence", decode(1, [70, 0, 3]), known=no_keys(1, _ALL))
    yield Case("no_keys", "first_queries", decode(4, [1, 70], 4), known=no_keys(0, slice(3)))
    for name, arguments in (
        ("empty_sequences", decode(1, [0, 0], keys=70)),
        ("empty_table", decode(1, [0, 0])),
        ("empty_cache", decode(1, [0, 0], page=None)),
    ):
        yield Case("no_keys", name, arguments, known=no_keys(_ALL, _ALL))
    yield Case("empty", "no_batch", decode(1, [], keys=40))
    yield Case("empty", "no_queries", decode(0, [5]))


def _bad_values() -> Iterator[Case]:
    for heads, page in ((16, 16), (128, 64)):
        valid = viewed(decode(1, [2 * page] * 2, heads, page), amid_poison, "cache")
        for page_id in (-1, 6, 2**31 - 1, -(2**31)):  # The pool has 6 pages.
            arguments = replaced(valid, "block_table", (_ALL, 1), [page_id] * 2)
            yield Case("bad_values", f"page_{page_id}_of_{page}", arguments, OUT_OF_RANGE)
        arguments = replaced(valid, "kv_len", _ALL, [2 * page + 1, 2**31 - 1])
        yield Case("bad_values", f"past_the_table_of_{page}", arguments, OUT_OF_RANGE)
    dense = viewed(decode(1, [40] * 4, page=None), amid_poison, "cache")
    arguments = replaced(dense, "kv_len", _ALL, [41, -1, 2**31 - 1, -(2**31)])
    yield Case("bad_values", "dense_lengths", arguments, OUT_OF_RANGE)


def _views() -> Iterator[Case]:
    base = decode(2, [135, 50], 8)
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(base, view, "q", "cache"))
        yield Case("views", f"table_{view.__name__}", viewed(base, view, "block_table", "kv_len"))
    yield Case("views", "q_heads_first", viewed(base, heads_first, "q"))
    yield Case("views", "shared_pages", viewed(base, first_repeated(0), "block_table"))
    alike = decode(2, [135, 135], 8, page=None)
    yield Case("views", "one_sequence_twice", viewed(alike, first_repeated(0), "q", "cache"))
    yield Case("views", "rows_first", viewed(base, heads_first, "cache"))
    yield Case(
        "views", "dense_amid_poison", viewed(decode(1, [70, 5], page=None), amid_poison, "cache")
    )


def _many_heads() -> Iterator[Case]:
    """On Hopper, over 16 heads of all queries take another program."""
    case, base = partial(Case, hardware=True), decode(2, [135, 0, 50], 40)
    for view in (amid_poison, misaligned, heads_first):
        yield case("views", f"40_heads_{view.__name__}", viewed(base, view, "q", "cache"))
    yield case("extreme", "huge_logits_40_heads", decode(1, [300, 70], 40, scale=40.0))
    wide = decode(1, [700, 9], 17, index_dtype=torch.int64)
    yield case("basic", "int64_17_heads", wide, dtypes=(torch.float16,))
    yield case("basic", "64_equal_sequences", decode(1, [1000] * 64, 128))


def _large() -> Iterator[Case]:
    for name, arguments in (
        ("64_sequences_128_heads", decode(1, uneven(64, 5000), 128)),
        ("33_sequences_128_heads_2_queries", decode(2, uneven(33, 5000), 128)),
        ("300_sequences_16_heads", decode(1, uneven(300, 900), 16, 16)),
        ("140_equal_sequences", decode(1, [1024] * 140, 64)),
        ("one_long_sequence", decode(4, [3, 70001, 0, 70], 40, 48)),
        ("one_long_sequence_16_heads", decode(1, [160001], 16)),
        ("dense_33_sequences", decode(2, uneven(33, 3000), 128, None)),
    ):
        yield Case("ragged", name, arguments, Check.VALUES | Check.REPEATABILITY, hardware=True)

    pages, used = math.ceil(2**31 / (64 * 576)) + 9, 3

    def huge(heads: int, make: Inputs) -> dict[str, Any]:
        table = make.lengths(range(pages - 1, pages - 1 - used, -1))[None]
        small = decode(1, [64 * used - 5], heads)(make)
        return {**small, "cache": make.randn(pages, 64, 576), "block_table": table}

    def last_pages(given: dict[str, Any]) -> list[Excerpt]:
        cut = {
            "cache": given["cache"][-used:],
            "block_table": given["block_table"] - (pages - used),
        }
        return [Excerpt(given | cut, {"out": ..., "lse": ...})]

    for name, heads in (("pool", 128), ("pool_16_heads", 16)):
        yield Case("huge", name, partial(huge, heads), excerpts=last_pages)


def _sequences() -> Iterator[Case]:
    yield Case("basic", "600", decode(1, [600, 40]), Check.REPEATABILITY)
    traced = [
        decode(2, [keys] * batch, 4, 16, SMALL) for batch, keys in ((3, 128), (5, 196), (6, 257))
    ]
    traced = [viewed(call, heads_first, "q") for call in traced]
    yield Case("basic", "sizes", traced[0], Check.TRACING, then=traced[1:])
    for heads in (16, 128):
        lengths = ([5, 5, 5, 5], [300, 1, 0, 0], [129, 128, 299, 7])
        first, *later = (decode(1, kv_len, heads, keys=300) for kv_len in lengths)
        yield Case("basic", f"replay_{heads}_heads", first, Check.STREAMS, then=later)
    for name, stride in (("sweep", 59), ("full_sweep", 1)):
        first, *later = (
            decode(1 + keys % 4, [keys] * (1 + keys % 9), 4, 16, SMALL, scale=1 / (7 + keys))
            for keys in range(1, 301, stride)
        )
        yield Case("basic", name, first, Check.COMPILE_STORM, then=later, hardware=stride == 1)


def mla_decode_workloads() -> Iterator[Workload]:
    equal = [4096] * 128
    # The mean is 4096 too.
    ragged = [64 + 37 * sequence % 128 * 8064 // 127 for sequence in range(128)]
    yield Workload("128x4096 H128", decode(1, equal, 128), floor=550, floor_unit="TFLOP/s")
    yield Workload("128x4096 H16", decode(1, equal, 16), floor=0.92, floor_unit="copy")
    yield Workload("128x4096 H128 Sq2", decode(2, equal, 128))
    yield Workload("128x4096 H64", decode(1, equal, 64))
    for name, arguments, times in (
        ("equal 128x4096 H128", decode(1, equal, 128), (261, 235)),
        ("16x1024 H16", decode(1, [1024] * 16, 16), (24.8, 22.8)),
        ("ragged 128x64..8128 H128", decode(1, ragged, 128), (267, 236)),
    ):
        yield Workload(name, arguments, floor=0.93, recorded=flash_mla(*times))
    yield Workload("ragged 128x64..8128 H16", decode(1, ragged, 16))
    yield Workload("ragged 32x0..32768 H128", decode(1, uneven(32, 32768), 128))
    yield Workload("1x131072 H128", decode(1, [131072], 128))
    yield Workload("host", decode(1, [64], page=None), {"PyTorch": attend}, host=True)
