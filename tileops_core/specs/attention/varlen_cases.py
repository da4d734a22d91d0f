"""Cases and workloads for `attention_varlen` and its backward.

Gradients keep to two programs: plain heads of 128, and `_loaded`.
"""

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
    Excerpt,
    Inputs,
    Kind,
    Known,
    Workload,
    amid_poison,
    every_other,
    heads_first,
    misaligned,
    viewed,
)
from tileops_core.specs.attention.inputs import (
    QKV,
    boundaries,
    for_backward,
    packed,
    packed_on_pages,
    replaced,
)
from tileops_core.specs.attention.option_cases import varlen_option_cases
from tileops_core.specs.attention.peers import LLAMA, sdpa
from tileops_core.specs.attention.serving_workloads import mixed_steps
from tileops_core.specs.attention.training_workloads import short_prompts
from tileops_core.specs.attention.varlen import AttentionVarlen
from tileops_core.specs.attention.wide_cases import varlen_wide_cases

_TRAINING = Check.VALUES | Check.GRADIENTS
_CU = ("cu_seqlens_q", "cu_seqlens_k")
_UNEVEN = boundaries(200, 1, 35, 129, 64)
_SOME_EMPTY = ([0, 0, 5, 9, 9], [0, 7, 12, 16, 20])
_mixed = partial(packed_on_pages, heads=(8, 2), dim=128, causal=True)


def _plain(kind: Kind, name: str, arguments: Arguments, **fields: Any) -> Case:
    return Case(kind, name, arguments, unused=("lse",), **{"checks": _TRAINING, **fields})


def _loaded(
    cu_q: Sequence[int], cu_k: Sequence[int], kv_len: Sequence[int], **options: Any
) -> Arguments:
    """Every optional input at once, with int64 indices and sinks in `q`'s dtype."""
    options = {"softcap": 3.0, "deterministic": True, "index_dtype": torch.int64, **options}
    base = packed(cu_q, cu_k, (4, 2), 64, kv_len=kv_len, **options)
    return lambda make: {**base(make), "sinks": make.randn(4) * 3}


def _no_keys(rows: slice) -> list[Known]:
    return [Known("out", 0.0, rows), Known("lse", -torch.inf, (..., rows))]


def attention_varlen_cases() -> Iterator[Case]:
    for group in (_lengths, _options, _bad_values, _pages, _large, _sequences, varlen_option_cases):
        yield from group()
    yield from varlen_wide_cases()


def _lengths() -> Iterator[Case]:
    cross = (boundaries(70, 3, 140, 20), boundaries(200, 129, 30, 0))
    for name, causal in (("full", False), ("causal", True)):
        yield _plain("ragged", name, packed(_UNEVEN, causal=causal))
        yield _plain("ragged", f"{name}_other_keys", packed(*cross, (3, 1), causal=causal))
    yield _plain("basic", "one_sequence", packed([0, 128], heads=(2, 2)))
    short = boundaries(*(1 + 7 * b % 11 for b in range(40)))
    yield _plain("ragged", "40_short_sequences", packed(short, heads=(1, 1), causal=True))
    decode = packed(boundaries(1, 2, 1), boundaries(300, 63, 1), (8, 2), causal=True)
    yield _plain("ragged", "few_queries", decode)
    mla = packed(_UNEVEN, dim=192, v_dim=128, causal=True)
    yield Case("ragged", "d192_dv128", mla, dtypes=(torch.float16,))
    yield Case("ragged", "configs", packed(_UNEVEN, causal=True), Check.CONFIGS)
    counts = torch.cat([torch.arange(1.0, n + 1).double() for n in (200, 1, 35, 129, 64)])
    counted = packed(_UNEVEN, causal=True, scale=0.0)
    yield Case("ragged", "count_keys", counted, known=[Known("lse", lambda _: counts.log())])

    yield _plain("no_keys", "empty_sequences", packed(*_SOME_EMPTY, causal=True))
    after = packed([0, 7, 20], rows=(24, 24), causal=True)
    yield _plain("poison", "rows_after", after, known=_no_keys(slice(20, None)))
    around = packed([140, 147, 160], [3, 50, 200], rows=(430, 333))
    known = [*_no_keys(slice(140)), *_no_keys(slice(160, None))]
    yield _plain("poison", "rows_around", around, known=known)
    for name, arguments in (
        ("no_sequences", packed([0], rows=(20, 20))),
        ("only_empty_sequences", packed([0, 0, 0], rows=(20, 20))),
        ("tk_0", packed([0, 2, 5], [0, 0, 0])),
    ):
        yield _plain("no_keys", name, arguments, known=_no_keys(slice(None)))
    yield _plain("empty", "no_tokens", packed([0, 0]))

    base = packed(boundaries(70, 9, 135), heads=(4, 2), causal=True)
    for view in (heads_first, amid_poison, misaligned, every_other):
        yield _plain("views", view.__name__, viewed(base, view, *QKV))
    for view in (misaligned, every_other):
        yield _plain("views", f"{view.__name__}_boundaries", viewed(base, view, *_CU))


def _options() -> Iterator[Case]:
    for left, right in ((17, 0), (40, 70)):
        yield _plain("ragged", f"window_{left}_{right}", packed(_UNEVEN, window=(left, right)))
    yield _plain("basic", "negative_scale", packed(_UNEVEN, causal=True, scale=-0.1))
    sizes = ([5, 155, 156, 285, 290], [0, 300, 330, 470, 480], [300, 17, 100, 0])
    for name, options in (
        ("full", {}),
        ("causal", {"causal": True}),
        ("window", {"window": (50, 3)}),
    ):
        arguments = _loaded(*sizes, rows=(300, 500), **options)
        known = [Known("lse", lambda given: given["sinks"][:, None], (..., slice(285, None)))]
        yield Case("poison", f"every_option_{name}", arguments, _TRAINING, known=known)

    def hinted(hint: int) -> Arguments:
        return packed(_UNEVEN, causal=True, max_seqlen_q=hint, max_seqlen_k=hint)

    yield _plain("basic", "hints_too_large", hinted(2**40))
    for hint in (0, 1, 64):
        yield _plain(
            "bad_values", f"hints_of_{hint}", hinted(hint), checks=_TRAINING | Check.VALUE_CHECK
        )


def _bad_values() -> Iterator[Case]:
    for name, ends in (
        ("below_0", [-(2**31), -1, 30, 70]),
        ("past_the_end", [0, 30, 71, 2**31 - 1]),
    ):
        arguments = packed(ends, rows=(70, 70), causal=True)
        yield Case("bad_values", name, viewed(arguments, amid_poison, *QKV), OUT_OF_RANGE)
    wide = _loaded([-(2**32) + 9, 30, 2**32 + 40], [0, 30, 70], [30, 40], rows=(70, 70))
    yield Case("bad_values", "past_32_bits", viewed(wide, amid_poison, *QKV), OUT_OF_RANGE)
    too_long = _loaded([0, 20, 40, 60], [0, 30, 70, 90], [31, 2**32 + 1, -1])
    yield Case("bad_values", "kv_len", too_long, OUT_OF_RANGE)
    decreasing = packed([0, 60, 20, 70], causal=True)
    yield Case("bad_values", "decreasing", decreasing, OUT_OF_RANGE)
    keys_alone = packed([0, 20, 60, 70], [0, 60, 20, 70], causal=True)
    yield Case("bad_values", "keys_decreasing", keys_alone, OUT_OF_RANGE)


def _pages() -> Iterator[Case]:
    q_len, kv_len = [1, 150, 1, 0, 4, 37, 1], [333, 280, 1, 50, 129, 37, 0]
    for page in (1, 16, 48, 64):
        yield Case(
            "poison", f"prefill_and_decode_pages_of_{page}", _mixed(q_len, kv_len, 340, page)
        )
    spare = _mixed(q_len, kv_len, 340, 16, spare=140, heads=(3, 1), window=(70, 0))
    yield Case("poison", "paged_rows_after", spare, known=_no_keys(slice(sum(q_len), None)))
    yield Case("ragged", "paged_decode_only", _mixed([1, 3, 0, 8], [530, 63, 9, 8], 530, 16))
    lying = _mixed(q_len, kv_len, 340, 16, max_seqlen_q=1, max_seqlen_k=1)
    yield Case("bad_values", "paged_hints_of_1", lying, Check.VALUES | Check.VALUE_CHECK)
    options = {"softcap": 3.0, "sinks": True, "window": (50, 3), "index_dtype": torch.int64}
    loaded = packed_on_pages(q_len, kv_len, 340, 48, spare=3, heads=(4, 4), **options)
    yield Case("poison", "paged_every_option", loaded)
    valid = viewed(_mixed([1, 20], [96, 96], 96, 16), amid_poison, "k", "v")
    for name, arguments in (
        ("pages", replaced(valid, "block_table", (slice(None), 2), [-1, 14])),
        ("past_the_table", replaced(valid, "kv_len", slice(None), [97, 2**31 - 1])),
    ):
        yield Case("bad_values", f"paged_{name}", arguments, OUT_OF_RANGE)
    # A server frees the pages behind a window, and leaves a finished sequence's row as it was.
    windowed = _mixed([1, 20, 0], [96, 96, 96], 96, 16, window=(28, 0))
    freed = replaced(windowed, "block_table", (slice(None), slice(3)), [-1, 99, 2**31 - 1])
    yield Case("poison", "paged_entries_that_no_query_reaches", replaced(freed, "kv_len", 2, [999]))
    edge = replaced(windowed, "block_table", (1, slice(3, 4)), [-1])
    yield Case("bad_values", "paged_first_page_in_the_window", edge, OUT_OF_RANGE)


def _large() -> Iterator[Case]:
    uneven = boundaries(3000, 1100, 2048, 500, 200, 35, 1)
    yield _plain("ragged", "very_uneven", packed(uneven, heads=(8, 2), causal=True), hardware=True)
    cu_q, cu_k = [3, 703, 704, 704, 1004, 1133], [9, 909, 1309, 1314, 1414, 1543]
    narrow = packed(cu_q, cu_k, (8, 2), 56, rows=(1200, 1600), causal=True)
    yield _plain("poison", "uneven_d56", narrow, hardware=True)
    many = boundaries(*(37 * b % 150 for b in range(1100)))
    yield _plain("ragged", "1100_sequences", packed(many, causal=True), hardware=True)
    q_len = [1] * 20 + [1100, 512] + [1] * 20
    kv_len = [queries + 997 * b % 3000 for b, queries in enumerate(q_len)]
    serving = _mixed(q_len, kv_len, 4100, 64, heads=(32, 8))
    yield Case("ragged", "serving_batch", serving, hardware=True)

    count, length = 2049, 1024

    def huge(make: Inputs) -> dict[str, Any]:
        tokens, cu = make.randn(count * length, 8, 128), make.lengths(boundaries(*[length] * count))
        hints = {"max_seqlen_q": length, "max_seqlen_k": length}
        return {**dict.fromkeys(QKV, tokens), **dict.fromkeys(_CU, cu), **hints}

    yield Case("huge", "tokens", huge, excerpts=_end_sequences)


def _end_sequences(given: dict[str, Any]) -> Iterator[Excerpt]:
    """The first sequence alone, and the last."""
    for b in (0, len(given["cu_seqlens_q"]) - 2):
        ends = {side: given[f"cu_seqlens_{side}"][b : b + 2] for side in "qk"}
        rows, keys = (slice(*pair.tolist()) for pair in ends.values())
        places = {"q": rows, "k": keys, "v": keys}
        alone = {name: given[name][place] for name, place in places.items()}
        for side, pair in ends.items():
            alone[f"cu_seqlens_{side}"] = pair - pair[0]
            alone[f"max_seqlen_{side}"] = int(pair[1] - pair[0])
        if given.get("kv_len") is not None:
            alone["kv_len"] = given["kv_len"][b : b + 1]
        yield Excerpt(given | alone, {**places, "out": rows, "lse": (..., rows)})


def _sequences() -> Iterator[Case]:
    same_bits = Check.REPEATABILITY | Check.BATCH_INVARIANCE
    for q_len, kv_len, hardware in (
        ([3, 150, 140], [300, 150, 200], False),
        ([2000, *range(9, 900, 30), 2000], [2000, *range(9, 900, 30), 2000], True),
    ):
        arguments = _loaded(boundaries(*q_len), boundaries(*kv_len), kv_len, causal=True)
        name = f"deterministic_{max(q_len)}"
        yield Case("basic", name, arguments, same_bits, excerpts=_end_sequences, hardware=hardware)

    traced = [
        _loaded(boundaries(*lengths), boundaries(*lengths), lengths, causal=True)
        for lengths in ([100, 28], [7, 60, 129], [200, 3, 50, 4])
    ]
    yield Case("basic", "sizes", traced[0], Check.TRACING, then=traced[1:])

    # A graph keeps the hints that it was captured with.
    first, *later = (
        packed(ends, rows=(300, 300), causal=True)
        for ends in ([0, 20, 40, 60], [0, 299, 299, 300], [0, 1, 130, 250])
    )
    yield Case("basic", "replay", first, Check.STREAMS, then=later)
    first, *later = (
        _mixed(q_len, kv_len, 300, 16, spare=160 - sum(q_len))
        for q_len, kv_len in (
            ([1, 1, 1, 1], [5, 5, 5, 5]),
            ([150, 1, 0, 0], [300, 1, 0, 0]),
            ([1, 30, 128, 1], [129, 128, 299, 7]),
        )
    )
    yield Case("basic", "paged_replay", first, Check.STREAMS, then=later)

    first, *sweep = (
        packed(boundaries(size, *[3] * (size % 9)), causal=True, scale=1 / (7 + size))
        for size in range(1, 301, 37)
    )
    yield Case("basic", "sweep", first, Check.COMPILE_STORM, then=sweep)


def attention_varlen_backward_cases() -> Iterator[Case]:
    """What the forward's gradient checks leave out."""
    call = partial(for_backward, AttentionVarlen())
    after = call(packed([0, 7, 20], rows=(24, 24), causal=True))
    zeros = [Known(name, 0.0, slice(20, None)) for name in ("dq", "dk", "dv")]
    yield Case("poison", "rows_after", after, known=zeros)
    zeros = [Known(n, 0.0, keys) for n in ("dk", "dv") for keys in (slice(7), slice(16, None))]
    yield Case("no_keys", "empty_sequences", call(packed(*_SOME_EMPTY)), known=zeros)
    loaded = _loaded([5, 75, 90], [0, 140, 200], [135, 9], rows=(100, 210), causal=True)
    loaded = call(loaded, grad_lse=True)
    yield Case("poison", "every_option", loaded)
    yield Case(
        "views", "every_other", viewed(loaded, every_other, "grad", "out", "lse", "grad_lse")
    )
    yield Case("views", "heads_first", viewed(loaded, heads_first, "grad", "out"))
    yield Case("ragged", "configs", call(packed(_UNEVEN, causal=True)), Check.CONFIGS)
    for dim, v_dim in ((128, 128), (192, 128), (256, 256)):
        ends = [3, 1103, 1103, 1232, 1500]
        long = call(packed(ends, None, (6, 1), dim, v_dim=v_dim, rows=(1510, 1510), causal=True))
        yield Case("poison", f"one_key_head_d{dim}", long, Check.CONFIGS, hardware=True)
    decreasing = call(packed([0, 60, 20, 70], causal=True))
    yield Case("bad_values", "decreasing", decreasing, Check.CONTAINMENT)
    first, later = (call(packed(ends, causal=True)) for ends in ([0, 9, 30], [0, 20, 50, 70]))
    yield Case("basic", "sizes", first, Check.TRACING, then=[later])
    first, later = (
        call(packed(ends, rows=(300, 300), causal=True))
        for ends in ([0, 20, 40, 60], [0, 1, 130, 290])
    )
    yield Case("basic", "replay", first, Check.STREAMS, then=[later])


def attention_varlen_workloads() -> Iterator[Workload]:
    cu = boundaries(8000, 4100, 2048, 1500, 500, 200, 35, 1)
    uneven, fa2 = packed(cu, heads=LLAMA, causal=True), {"FlashAttention-2": _flash_varlen}
    yield Workload("causal 1..8000 32/8", uneven, fa2, 1.6)
    yield Workload("backward 1..8000 32/8", uneven, fa2, backward=True)
    yield short_prompts()
    yield from mixed_steps()
    one = packed([0, 128], heads=(8, 8), causal=True)
    yield Workload("host", one, {"SDPA": _sdpa_on_one_sequence}, host=True)


def _sdpa_on_one_sequence(q: Tensor, k: Tensor, v: Tensor, causal: bool, **_: Any) -> Tensor:
    return sdpa(q[None], k[None], v[None], causal)[0]


def _flash_varlen(q: Tensor, k: Tensor, v: Tensor, causal: bool, **given: Any) -> Tensor:
    # The public wrapper's arguments differ from one PyTorch release to the next.
    lengths = (given[f"{name}_{side}"] for name in ("cu_seqlens", "max_seqlen") for side in "qk")
    out: Tensor = torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, causal, False)[0]
    return out
