"""Cases and workloads for `moe`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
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
    every_other,
    misaligned,
    viewed,
)
from tileops_core.checks import FP8
from tileops_core.specs.attention.inputs import replaced

_TRAINING = Check.VALUES | Check.GRADIENTS
_MATRICES = ("w_gate_up", "w_down")


def choices(make: Inputs, tokens: int, k: int, experts: int) -> Tensor:
    """Distinct experts for each token, as int64."""
    return make.randn(tokens, experts, dtype=torch.float32).topk(k).indices


def with_marks(ids: Tensor, experts: int) -> Tensor:
    """Mark the first token's ids as skipped, and every third after them."""
    return _with_some_replaced(ids, [-1, experts])


def with_strays(ids: Tensor, experts: int) -> Tensor:
    limits = torch.iinfo(ids.dtype)
    return _with_some_replaced(ids, [-1, experts, limits.max, limits.min, limits.max // 2 + 2])


def _with_some_replaced(ids: Tensor, others: list[int]) -> Tensor:
    pair = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    kept = (pair % 3 > 0) & (pair >= ids.shape[1])
    return ids.where(kept, ids.new_tensor(others)[pair % len(others)])


def mixture(
    tokens: int, k: int = 2, experts: int = 4, hidden: int = 128, inner: int = 64, **options: Any
) -> Arguments:
    return lambda make: {
        "x": make.randn(tokens, hidden),
        "w_gate_up": make.randn(experts, 2 * inner, hidden).mul_(max(hidden, 1) ** -0.5),
        "w_down": make.randn(experts, hidden, inner).mul_(max(inner, 1) ** -0.5),
        "ids": choices(make, tokens, k, experts),
        "weights": make.randn(tokens, k, dtype=torch.float32),
        **options,
    }


def in_fp8(arguments: Arguments) -> Arguments:
    """The same call with FP8 experts, whose blocks' scales are far apart."""

    def quantised(make: Inputs) -> dict[str, Any]:
        given = arguments(make)
        for matrix, scale in zip(_MATRICES, ("gate_up_scale", "down_scale"), strict=True):
            experts, rows, width = given[matrix].shape
            noise = make.randn(experts, -(-rows // 128), -(-width // 128), dtype=torch.float32)
            given[scale] = (noise > 0) * (1.4 / 256) + 0.3 / 256
            given[matrix] = (given[matrix] * 256).to(FP8)
        return given

    return quantised


def _routed(arguments: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
    return viewed(arguments, change, "ids")


def _poisoned(arguments: Arguments) -> Arguments:
    """Expert 1 has no token. It is NaN, as is the weight of each skipped id."""

    def poisoned(make: Inputs) -> dict[str, Any]:
        given = arguments(make)
        skipped = given["ids"] == 1
        given["ids"][skipped] = -1
        given["weights"][skipped] = torch.nan
        for name in _MATRICES:
            given[name][1] = torch.nan
        return given

    return poisoned


def _narrow(make: Inputs) -> dict[str, Any]:
    given = mixture(13)(make)
    return {**given, "ids": given["ids"].int(), "weights": given["weights"].to(make.dtype)}


def _in_the_last_expert(make: Inputs) -> dict[str, Any]:
    given = mixture(2, 1, 257, 4096, 1024)(make)
    return {**given, "ids": torch.full_like(given["ids"], 256)}


def _last_expert_alone(given: dict[str, Any]) -> Iterator[Excerpt]:
    alone = {name: given[name][-1:] for name in _MATRICES}
    yield Excerpt({**given, **alone, "ids": given["ids"] - 256}, {"out": ...})


def moe_cases() -> Iterator[Case]:
    small = mixture(13)
    yield Case("basic", "2_of_4", small, _TRAINING, HALVES)
    yield Case("basic", "repeated", mixture(70), Check.CONFIGS | Check.REPEATABILITY)
    for kind in ("relu", "gelu", "gelu_tanh"):
        yield Case("basic", kind, mixture(13, activation=kind), _TRAINING)
    yield Case("basic", "int32_ids_and_half_weights", _narrow, _TRAINING)
    yield Case("ragged", "one_token", mixture(1), _TRAINING)
    yield Case("ragged", "one_expert", mixture(7, 1, 1), _TRAINING)
    yield Case("ragged", "H111_I50", mixture(9, hidden=111, inner=50), _TRAINING)
    yield Case("ragged", "11_of_13", mixture(5, 11, 13, 72, 40), _TRAINING)
    counted = _routed(mixture(12, 1), lambda ids: ids.new_tensor([1, *[2] * 8, 3, 3, 3])[:, None])
    yield Case("ragged", "counts_0_1_8_3", counted, _TRAINING)
    overloaded = _routed(mixture(75), lambda ids: torch.full_like(ids, 2))
    yield Case("ragged", "every_id_the_same", overloaded, _TRAINING)
    large = mixture(7857, 6, 40, 1096, 264)
    yield Case("ragged", "7857_tokens", large, _TRAINING | Check.REPEATABILITY, hardware=True)

    zero = [Known("out", 0.0)]
    marked = _routed(small, lambda ids: with_marks(ids, 4))
    yield Case("no_keys", "skipped_ids", marked, _TRAINING, known=[Known("out", 0.0, 0)])
    for stray in (-2, 5):
        last = replaced(small, "ids", (-1, slice(-1, None)), [stray])
        yield Case("bad_values", f"id_{stray}", last, OUT_OF_RANGE)
    yield Case(
        "bad_values", "stray_ids", _routed(small, partial(with_strays, experts=4)), OUT_OF_RANGE
    )
    unrouted = _routed(small, lambda ids: torch.full_like(ids, -1))
    yield Case("no_keys", "every_id_skipped", unrouted, _TRAINING, known=zero)
    yield Case("poison", "unused_expert_and_weights", _poisoned(small), _TRAINING)
    yield Case("empty", "no_tokens", mixture(0), _TRAINING)
    yield Case("empty", "no_choices", mixture(3, 0), _TRAINING, known=zero)
    yield Case("empty", "no_inner_channels", mixture(3, inner=0), _TRAINING, known=zero)
    for view in (amid_poison, misaligned, every_other):
        everything = viewed(small, view, "x", *_MATRICES, "ids", "weights")
        yield Case("views", view.__name__, everything, _TRAINING)
    transposed = viewed(small, lambda w: w.mT.contiguous().mT, *_MATRICES)
    yield Case("views", "transposed_experts", transposed, _TRAINING)
    yield Case("huge", "last_of_257_experts", _in_the_last_expert, excerpts=_last_expert_alone)
    many = mixture(2**16 + 9, 8, 8, 4096, 64)
    yield Case("huge", "pairs", many, batched=("x", "ids", "weights"))

    lengths = [mixture(tokens) for tokens in (9, 12, 15)]
    yield Case("basic", "sizes", lengths[0], Check.TRACING, then=lengths[1:])
    yield Case("basic", "replay", small, Check.STREAMS, then=[marked, unrouted, small])
    sweep = [mixture(tokens, experts=16) for tokens in (2, 3, 17, 64, 135)]
    yield Case("basic", "sweep", mixture(1, experts=16), Check.COMPILE_STORM, then=sweep)
    yield from _fp8_cases()


def _fp8_cases() -> Iterator[Case]:
    small = in_fp8(mixture(13, hidden=256, inner=256))
    yield Case("basic", "fp8", small, Check.VALUES | Check.REPEATABILITY)
    yield Case("basic", "fp8_pow2_scale", lambda make: {**small(make), "pow2_scale": True})
    yield Case("ragged", "fp8_H208_I144", in_fp8(mixture(13, hidden=208, inner=144)))
    yield Case("ragged", "fp8_1000_tokens", in_fp8(mixture(1000, 4, 9, 2304, 384)), hardware=True)
    silent = viewed(small, lambda x: x * (x[:, :1] != x[0, 0]), "x")
    yield Case("extreme", "fp8_zero_token", silent, known=[Known("out", 0.0, 0)])
    marked = _routed(small, lambda ids: with_marks(ids, 4))
    yield Case("no_keys", "fp8_skipped_ids", marked, known=[Known("out", 0.0, 0)])
    strays = _routed(small, partial(with_strays, experts=4))
    yield Case("bad_values", "fp8_stray_ids", strays, OUT_OF_RANGE)
    yield Case("views", "fp8", viewed(small, every_other, "x", "gate_up_scale", "down_scale"))
    yield Case("empty", "fp8_no_tokens", in_fp8(mixture(0)))
    yield Case("basic", "fp8_replay", small, Check.STREAMS, then=[marked])


def moe_workloads() -> Iterator[Workload]:
    peers = {"sort and _grouped_mm": _sort_and_multiply}
    for tokens, floor in ((4096, 1.4), (32, 1.2)):
        yield Workload(f"8 of 128, H=2048, I=768, {tokens} tokens", _layer(tokens), peers, floor)
    yield Workload("backward, 4096 tokens", _layer(4096), peers, backward=True)


def _layer(tokens: int) -> Arguments:
    """A layer of Qwen3-30B-A3B."""
    return viewed(mixture(tokens, 8, 128, 2048, 768), lambda w: w.softmax(1), "weights")


def _sort_and_multiply(
    x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    keys, order = ids.flatten().sort()
    experts = torch.arange(len(w_down), device=x.device)
    offsets = torch.searchsorted(keys, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], w_gate_up.mT, offsets).chunk(2, 1)
    rows = torch._grouped_mm(F.silu(gate) * up, w_down.mT, offsets)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (weights.to(x.dtype)[:, None] @ rows[places].unflatten(0, ids.shape))[:, 0]
