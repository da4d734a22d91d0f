"""The recurrences' cases of grouped heads, packing, normalised keys and decays by channel.

Each mix of those costs compiles, so the cases vary sizes and values over a few mixes.
"""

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
    Known,
    amid_poison,
    every_other,
    viewed,
)
from tileops_core.specs.attention.inputs import QKV, first_repeated
from tileops_core.specs.subquadratic.inputs import edited

Call = Callable[..., Arguments]

_ALL = slice(None)
_TRAINING = Check.VALUES | Check.GRADIENTS
# Sequences end inside a chunk and on its edge, and some are empty.
_LENGTHS = (0, 70, 1, 0, 32, 25, 0)


def _packed(call: Call, lengths: tuple[int, ...] = _LENGTHS, *sizes: int, **rest: Any) -> Arguments:
    return call(1, sum(lengths), *sizes, lengths=lengths, **rest)


def layout_cases(call: Call) -> Iterator[Case]:
    for length in (1, 70):
        yield Case("basic", f"grouped_{length}", call(2, length, 2, group=3), _TRAINING)
    packed = _packed(call, _LENGTHS, 1, group=2)
    yield Case("ragged", "packed", packed, _TRAINING | Check.REPEATABILITY)
    yield Case("ragged", "packed_no_state", _packed(call, (5, 64, 3), state=False), _TRAINING)
    yield Case("ragged", "packed_one_token", _packed(call, (0, 1)), _TRAINING)
    yield Case("ragged", "packed_41_sequences", _packed(call, (1, 3) * 20 + (40,), 1, 16))
    yield Case(
        "views", "packed", viewed(viewed(packed, Tensor.long, "cu_seqlens"), amid_poison, *QKV)
    )
    unchanged = [Known("final_state", lambda given: given["state"])]
    yield Case("empty", "packed_no_tokens", _packed(call, (0, 0)), _TRAINING, known=unchanged)
    neighbour = edited(packed, "v", (0, 70), torch.nan)
    yield Case("poison", "packed_beside_nan", neighbour, gives_nan=True)
    forgotten = edited(edited(packed, "state", 4, torch.nan), "log_decay", (0, 71), -torch.inf)
    yield Case("poison", "packed_forgotten_state", forgotten)
    for name, index, value in (("start", 0, 1), ("falling", 3, 60), ("end", 7, 2**30)):
        bad = edited(packed, "cu_seqlens", index, value)
        yield Case("bad_values", f"cu_seqlens_{name}", bad, OUT_OF_RANGE)
    other = _packed(call, (40, 0, 0, 3, 20, 64, 1), 1, group=2)
    yield Case("basic", "packed_replay", packed, Check.STREAMS, then=[other, packed])
    large = _packed(call, (700, 1, 2000, 0, 333), 4, 128, group=2)
    yield Case("ragged", "packed_large", large, _TRAINING | Check.CONFIGS, hardware=True)


def normalized_cases(delta: Call) -> Iterator[Case]:
    call = partial(delta, normalize_qk=True)
    for length in (1, 70):
        yield Case("basic", f"normalized_{length}", call(2, length, 1, 40, group=2), _TRAINING)
        zeros = edited(
            edited(call(1, length, 1, group=2), "k", (_ALL, 0), 0.0), "q", (_ALL, -1), 0.0
        )
        yield Case("extreme", f"normalized_zeros_{length}", zeros, _TRAINING)
    yield Case("views", "normalized", viewed(call(2, 40), every_other, *QKV), _TRAINING)
    yield Case("ragged", "normalized_D256", call(2, 200, 3, 256), _TRAINING, hardware=True)
    traced = [_packed(call, lengths, 2, 16, group=2) for lengths in ((4, 5), (30, 0, 36))]
    yield Case("basic", "normalized_sizes", traced[0], Check.TRACING, then=traced[1:])


def channel_cases(delta: Call) -> Iterator[Case]:
    call = partial(delta, channels=True)
    for length in (1, 100):
        yield Case("basic", f"channels_{length}", call(2, length), _TRAINING | Check.REPEATABILITY)
        first = edited(call(1, length), "log_decay", (_ALL, 0, _ALL, 5), -torch.inf)
        forgotten = edited(first, "state", (_ALL, _ALL, 5), torch.nan)
        yield Case("poison", f"channels_forgotten_{length}", forgotten, _TRAINING)
    yield Case("ragged", "channels_D24_72", call(1, 33, 3, 24, 72, state=False), _TRAINING)
    every = _packed(call, _LENGTHS, 1, 96, 40, group=2, normalize_qk=True, narrow_gates=True)
    yield Case("ragged", "channels_packed", every, _TRAINING)
    yield Case("bad_values", "channels", edited(every, "cu_seqlens", 7, 5), OUT_OF_RANGE)
    yield Case("views", "channels", viewed(call(1, 40), every_other, "k", "log_decay"), _TRAINING)
    # The inverse of any of these decays overflows.
    yield Case("extreme", "channels_uneven", call(1, 70, decay=5.0), _TRAINING)
    yield Case("extreme", "channels_20", edited(call(1, 70), "log_decay", ..., -20.0), _TRAINING)
    resets = edited(call(1, 70), "log_decay", (_ALL, [0, 5, 6, 31, 48], _ALL, slice(9)), -torch.inf)
    yield Case("extreme", "channels_some_inf", resets, _TRAINING)
    same = viewed(call(1, 100, state=False), first_repeated(1), "q", "k")
    yield Case("extreme", "channels_same_key", same, _TRAINING)
    yield Case("basic", "channels_replay", call(2, 70), Check.STREAMS, then=[call(2, 70)])
    large = call(3, 700, 32, 128)
    yield Case("ragged", "channels_large", large, _TRAINING | Check.CONFIGS, hardware=True)
