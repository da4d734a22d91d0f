"""Conformance cases for `attention` with a few queries, and for paged caches.

They keep to two mixes of static options, `_plain` and `_loaded`, and a few other head sizes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tileops_core.cases import (
    HALVES,
    OUT_OF_RANGE,
    Arguments,
    Case,
    Check,
    Excerpt,
    Inputs,
    Known,
    amid_poison,
    every_other,
    heads_first,
    misaligned,
    viewed,
)
from tileops_core.specs.attention.inputs import MIXED_LENGTHS, QKV, dense, no_keys, paged, replaced

_PAGES = (1, 16, 48, 64)
_GROUPS = (1, 3, 4, 8)
_RAGGED = (1, 63, 127, 129, 1000)


def _plain(
    queries: int, kv_len: Sequence[int], group: int = 4, keys: int = 0, **options: Any
) -> Arguments:
    options = {"causal": True, "dim": 128, "kv_len": kv_len, **options}
    return dense(len(kv_len), queries, keys or max(kv_len), (2 * group, 2), **options)


def _loaded(queries: int, group: int, **options: Any) -> Arguments:
    """Every optional input at once, with int64 indices."""
    lengths: dict[str, Any] = {
        "q_len": [queries, 1, queries, queries // 2, queries],
        "kv_start": [0, 130, 7, 64, 90],
        "kv_len": [400, 257, 12, 65, 90],
    }
    options = {"softcap": 3.0, "sinks": True, "index_dtype": torch.int64, **options}
    return dense(5, queries, 400, (2 * group, 2), **lengths, **options)


def decode_cases() -> Iterator[Case]:
    for group in (_few_queries, _pages, _bad_tables, _views, _large, _sequences):
        yield from group()


def _few_queries() -> Iterator[Case]:
    for queries in range(1, 9):
        group, page = _GROUPS[queries % 4], _PAGES[(queries + queries // 5) % 4]
        mask: dict[str, Any] = {"window": (70, queries % 3)} if queries % 2 else {"causal": True}
        for name, arguments in (
            ("decode", _plain(queries, [2, 63, 129, 530], group, causal=queries != 6)),
            ("decode_every_option", _loaded(queries, group, **mask)),
        ):
            name = f"{name}_{queries}_queries_group_{group}"
            yield Case("poison", name, arguments)
            yield Case("poison", f"paged_{name}_pages_of_{page}", paged(arguments, page))
    yield Case("ragged", "paged_decode_group_71", paged(_plain(3, [200, 77], 71), 16))
    yield Case("ragged", "paged_decode_window", paged(_plain(2, _RAGGED, window=(127, 0)), 48))
    yield Case("basic", "paged_decode_negative_scale", paged(_plain(2, [90], scale=-0.1), 16))
    counts = torch.tensor([[997, 998, 999, 1000], [0, 0, 1, 2]], dtype=torch.float64)
    known = [Known("lse", lambda _: counts.log()[:, None])]
    counted = _plain(4, [1000, 2], scale=0.0)
    yield Case("ragged", "decode_count_keys", counted, known=known)
    yield Case("ragged", "paged_decode_count_keys", paged(counted, 48), known=known)
    yield Case("ragged", "decode_configs", _plain(2, _RAGGED), Check.CONFIGS)


def _pages() -> Iterator[Case]:
    for page in _PAGES:
        decode, prefill = _plain(1, _RAGGED), _plain(70, [70, 333, 9], 3)
        yield Case("ragged", f"paged_decode_reversed_{page}", paged(decode, page, reverse=True))
        yield Case("ragged", f"paged_prefill_reversed_{page}", paged(prefill, page, reverse=True))
    for page in (7, 256):
        yield Case("ragged", f"paged_decode_pages_of_{page}", paged(_plain(1, [600, 257]), page))
        yield Case("ragged", f"paged_prefill_pages_of_{page}", paged(_plain(40, [600], 1), page))
    halves = paged(_plain(1, [1, 37, 200]), 64)
    yield Case("poison", "paged_last_page", halves, dtypes=HALVES)
    yield Case("ragged", "paged_decode_configs", paged(_plain(2, _RAGGED), 16), Check.CONFIGS)
    yield Case("ragged", "paged_prefill_configs", paged(_plain(140, [333], 1), 16), Check.CONFIGS)
    for name, queries, dim, v_dim in (
        ("decode", 2, 40, 72),
        ("decode", 1, 256, 256),
        ("prefill", 70, 40, 72),
    ):
        arguments = paged(_plain(queries, [203, 70], dim=dim, v_dim=v_dim), 16)
        yield Case("ragged", f"paged_{name}_d{dim}_dv{v_dim}", arguments)
    options: dict[str, Any] = {"window": (50, 3), "softcap": 3.0, "sinks": True, **MIXED_LENGTHS}
    yield Case("poison", "paged_prefill_every_option", paged(dense(4, 150, 300, **options), 48))

    everything = slice(None)
    for name, arguments in (
        ("paged_empty_sequences", paged(_plain(1, [0, 0], keys=40), 16)),
        ("paged_empty_table", paged(_plain(1, [0, 0]), 16)),
    ):
        yield Case("no_keys", name, arguments, known=no_keys(everything, everything))
    yield Case("empty", "paged_no_batch", paged(_plain(1, [], keys=40), 16))


def _bad_tables() -> Iterator[Case]:
    for name, queries in (("decode", 1), ("prefill", 20)):
        valid = viewed(paged(_plain(queries, [96, 96]), 16), amid_poison, "k", "v")
        # The pool has 14 pages.
        for page_id in (-1, 14, 2**31 - 1, -(2**31)):
            arguments = replaced(valid, "block_table", (slice(None), 2), [page_id] * 2)
            yield Case("bad_values", f"paged_{name}_page_{page_id}", arguments, OUT_OF_RANGE)
        too_long = replaced(valid, "kv_len", slice(None), [97, 2**31 - 1])
        yield Case("bad_values", f"paged_{name}_past_the_table", too_long, OUT_OF_RANGE)
        # A server frees the pages behind a window. The first query here sees from key 48 on.
        windowed = paged(_plain(queries, [96, 96], window=(48 - queries, 0)), 16)
        freed = replaced(windowed, "block_table", (slice(None), slice(3)), [-1, 99, 2**31 - 1])
        yield Case("poison", f"paged_{name}_behind_the_window", freed)
        edge = replaced(windowed, "block_table", (1, slice(3, 4)), [-1])
        yield Case("bad_values", f"paged_{name}_first_page_in_the_window", edge, OUT_OF_RANGE)
    # Cut to 32 bits, these would name the pool's first page, which is NaN.
    wide = replaced(paged(_loaded(2, 4), 16), "block_table", (0, slice(2)), [2**32, -(2**32)])
    yield Case("bad_values", "paged_decode_page_past_32_bits", wide, OUT_OF_RANGE)
    long = replaced(paged(_plain(1, [9, 1500]), 1), "block_table", (1, slice(1499, None)), [-1])
    yield Case("bad_values", "paged_decode_last_of_many_pages", long, OUT_OF_RANGE)


def _views() -> Iterator[Case]:
    def in_one_pool(base: Arguments) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            given = base(make)
            k, v = torch.stack([given["k"], given["v"]], 1).unbind(1)
            return {**given, "k": k, "v": v}

        return arguments

    for name, queries in (("decode", 2), ("prefill", 40)):
        base = paged(_plain(queries, [135, 50]), 16)
        for view in (heads_first, amid_poison, misaligned, every_other):
            yield Case("views", f"paged_{name}_{view.__name__}", viewed(base, view, *QKV))
        for view in (amid_poison, misaligned, every_other):
            arguments = viewed(base, view, "block_table", "kv_len")
            yield Case("views", f"paged_{name}_table_{view.__name__}", arguments)
        yield Case("views", f"paged_{name}_k_unlike_v", viewed(base, heads_first, "k"))
        yield Case("views", f"paged_{name}_one_pool", in_one_pool(base))
        shared = viewed(base, lambda table: table[:1].expand_as(table), "block_table")
        yield Case("views", f"paged_{name}_shared_pages", shared)


def _large() -> Iterator[Case]:
    uneven = [1 + 997 * sequence % 4100 for sequence in range(33)]
    for name, arguments in (
        ("decode_33_sequences", paged(_plain(1, uneven), 64)),
        ("decode_300_sequences", paged(_plain(4, [n % 700 for n in uneven * 10][:300]), 16)),
        ("decode_one_long_sequence", paged(_plain(8, [3, 40001, 0, 70], 8), 48)),
        ("prefill_1100", paged(_plain(1100, [3001, 1100, 500]), 64)),
    ):
        yield Case("ragged", f"paged_{name}", arguments, hardware=True)

    pages, used = 131100, 3

    def huge(queries: int) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            pool = make.randn(pages, 16, 8, 128)
            return {
                "q": make.randn(1, queries, 32, 128),
                "k": pool,
                "v": pool,
                "kv_len": make.lengths([16 * used - 5]),
                "block_table": make.lengths(range(pages - 1, pages - 1 - used, -1))[None],
            }

        return arguments

    def last_pages(given: dict[str, Any]) -> list[Excerpt]:
        pool, table = given["k"][-used:], given["block_table"] - (pages - used)
        smaller = {**given, "k": pool, "v": pool, "block_table": table}
        return [Excerpt(smaller, {"out": ..., "lse": ...})]

    yield Case("huge", "pool_decode", huge(1), excerpts=last_pages)
    yield Case("huge", "pool_prefill", huge(20), excerpts=last_pages)


def _sequences() -> Iterator[Case]:
    same_bits = Check.REPEATABILITY | Check.BATCH_INVARIANCE
    batched = ("q", "kv_len", "block_table")
    for kv_len, hardware in (([600, 40, 333], False), ([2000, *range(9, 3000, 100), 2000], True)):
        arguments = paged(_plain(2, kv_len, deterministic=True), 16)
        name = f"paged_decode_{kv_len[0]}"
        yield Case("basic", name, arguments, same_bits, batched=batched, hardware=hardware)

    traced = [
        paged(_plain(2, [keys] * batch), 16) for batch, keys in ((3, 128), (4, 196), (5, 257))
    ]
    yield Case("basic", "paged_sizes", traced[0], Check.TRACING, then=traced[1:])

    for name, queries in (("decode", 1), ("prefill", 20)):
        first, *later = (
            paged(_plain(queries, kv_len, keys=300), 16)
            for kv_len in ([5, 5, 5, 5], [300, 1, 0, 0], [129, 128, 299, 7])
        )
        yield Case("basic", f"paged_replay_{name}", first, Check.STREAMS, then=later)

    def step(keys: int) -> Arguments:
        kv_len = [keys] * (1 + keys % 9)
        return paged(_plain(1 + keys % 8, kv_len, scale=1 / (7 + keys)), 16)

    for name, stride in (("paged_sweep", 37), ("paged_full_sweep", 1)):
        sweep = [step(keys) for keys in range(2, 301, stride)]
        yield Case("basic", name, step(1), Check.COMPILE_STORM, then=sweep, hardware=stride == 1)
