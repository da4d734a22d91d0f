"""Cases and workloads for `block_sparse_attention`. Every unselected block is NaN."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    Case,
    Check,
    Known,
    Workload,
    amid_poison,
    every_other,
    heads_first,
    misaligned,
    viewed,
)
from tileops_core.specs.attention.inputs import QKV, first_repeated
from tileops_core.specs.attention.peers import SOFTMAX_RIVAL
from tileops_core.specs.subquadratic.inputs import edited, selected

_ALL = slice(None)
_TENSORS = (*QKV, "block_indices")


def block_sparse_attention_cases() -> Iterator[Case]:
    for group in (_shapes, _nothing, _bad_values, _views, _large, _sequences):
        yield from group()


def _set(index: Any, values: int | list[int]) -> Callable[[Tensor], None]:
    def edit(indices: Tensor) -> None:
        indices[index] = indices.new_tensor(values)

    return edit


def _shapes() -> Iterator[Case]:
    yield Case("basic", "prefill", selected(1, 70, 70, 2, 16))
    for size in (1, 16, 48, 64, 100, 2**40):
        yield Case("poison", f"blocks_of_{size}", selected(2, 3, 700, 4, size))
    for heads in ((1, 1), (9, 3), (40, 2)):
        yield Case("ragged", f"heads_{heads[0]}_{heads[1]}", selected(2, 2, 300, 3, 32, heads))
    for dim, v_dim in ((128, 128), (72, 136), (65, 136), (72, 131), (256, 256)):
        yield Case("ragged", f"D{dim}_{v_dim}", selected(1, 3, 300, 3, 64, (16, 1), dim, v_dim))
    yield Case("ragged", "configs", selected(1, 3, 300, 3, 64), Check.CONFIGS)
    yield Case("basic", "repeated_block", selected(1, 3, 300, 4, 32, edit=_set((..., [1, 3]), 2)))
    yield Case("basic", "negative_scale", selected(1, 3, 300, 3, 64, scale=-0.1))
    yield Case("extreme", "huge_logits", selected(1, 3, 300, 3, 64, scale=40.0))
    ones = edited(selected(1, 5, 296, 3, 48), "v", ..., 1.0)
    yield Case("ragged", "values_of_1", ones, known=[Known("out", 1.0)])


def _nothing() -> Iterator[Case]:
    def late(indices: Tensor) -> None:
        indices[:, 0], indices[:, 1, :, :64] = -1, -1

    never = [Known("out", 0.0, (_ALL, 0))]
    yield Case("no_keys", "late_or_never", selected(1, 3, 300, 66, 4, edit=late), known=never)
    future = selected(1, 10, 40, 2, 32, edit=_set(..., 1))
    yield Case("no_keys", "future_block", future, known=[Known("out", 0.0, (_ALL, slice(2)))])
    early = selected(1, 5, 2, 2, 16, edit=_set((..., 0), 0))
    yield Case("no_keys", "before_the_keys", early, known=[Known("out", 0.0, (_ALL, slice(3)))])
    yield Case("no_keys", "no_blocks", selected(1, 3, 40, 0, 16), known=[Known("out", 0.0)])
    yield Case("no_keys", "empty_keys", selected(1, 3, 0, 2, 16), known=[Known("out", 0.0)])
    yield Case("empty", "no_sequences", selected(0, 3, 40, 2, 16))
    yield Case("empty", "no_queries", selected(2, 0, 40, 2, 16))

    # The last query alone sees the last key, which shares a block with the others'.
    last = edited(selected(1, 5, 40, 2, 16), "v", (_ALL, -1), torch.nan)
    yield Case("poison", "future_key", last, gives_nan=True)


def _bad_values() -> Iterator[Case]:
    stray = _set((..., slice(1, 6)), [10, -2, 2**31 - 1, -(2**31), 2**27])
    arguments = viewed(selected(2, 2, 300, 7, 32, edit=stray), amid_poison, "k", "v")
    yield Case("bad_values", "int32", arguments)
    # Cut to 32 bits, these would name the first block.
    wide = _set((..., slice(1, 3)), [2**32, -(2**32)])
    arguments = selected(1, 2, 300, 4, 32, index_dtype=torch.int64, edit=wide)
    yield Case("bad_values", "int64", arguments, dtypes=(torch.float16,))


def _views() -> Iterator[Case]:
    base = selected(2, 3, 200, 3, 32, (8, 2))
    for view in (amid_poison, misaligned, every_other, heads_first):
        yield Case("views", view.__name__, viewed(base, view, *_TENSORS))
    yield Case("views", "shared_indices", viewed(base, first_repeated(1), "block_indices"))


def _large() -> Iterator[Case]:
    yield Case("ragged", "nsa", selected(2, 2100, 2100, 16, 64, (32, 2), 128), hardware=True)
    many_keys = selected(2**31 // (8192 * 8 * 128) + 3, 2, 8192, 4, 64, (16, 8), 128)
    yield Case("huge", "keys", many_keys, batched=_TENSORS)
    many_queries = selected(2**31 // (512 * 64 * 128) + 3, 512, 512, 2, 32, (64, 1), 128)
    yield Case("huge", "queries", many_queries, batched=_TENSORS)


def _sequences() -> Iterator[Case]:
    yield Case("basic", "bits", selected(1, 3, 300, 3, 64), Check.REPEATABILITY)
    traced = [selected(2, queries, keys, 3, 16) for queries, keys in ((3, 128), (5, 196))]
    traced = [viewed(call, heads_first, "q") for call in traced]
    yield Case("basic", "sizes", traced[0], Check.TRACING, then=traced[1:])
    call = partial(selected, 4, 1, 300, 3, 64)
    yield Case(
        "basic", "replay", call(), Check.STREAMS, then=[call(edit=_set(slice(2), -1)), call()]
    )
    for name, stride in (("sweep", 59), ("full_sweep", 1)):
        first, *later = (
            selected(1 + keys % 9, 1, keys, 1 + keys % 4, 8 + keys % 70, scale=1 / (7 + keys))
            for keys in range(1, 301, stride)
        )
        yield Case("basic", name, first, Check.COMPILE_STORM, then=later, hardware=stride == 1)


def block_sparse_attention_workloads() -> Iterator[Workload]:
    prefill = selected(1, 32768, 32768, 16, 64, (64, 4), 128)
    yield Workload("1x32768 64/4 D128, 16 blocks of 64", prefill, rivals=SOFTMAX_RIVAL)
    decode = selected(128, 1, 8192, 16, 64, (64, 4), 128)
    yield Workload("decode 128x8192 64/4 D128, 16 blocks of 64", decode)
