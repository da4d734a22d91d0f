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
    column_major,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.checks import FP8
from tileops_core.dispatch import run_by_name
from tileops_core.selection import current_selection
from tileops_core.specs.attention.inputs import replaced
from tileops_core.specs.experts import mxfp4
from tileops_core.specs.experts.mxfp4_cases import random_mxfp4
from tileops_core.specs.int4.inputs import random_weight

_TRAINING = Check.VALUES | Check.GRADIENTS
_MATRICES = ("w_gate_up", "w_down")
_SCALES = ("gate_up_scale", "down_scale")
_BIASES = ("gate_up_bias", "down_bias")
GPT_OSS: dict[str, Any] = {"interleaved": True, "limit": 1.5, "slope": 1.702, "offset": 1.0}
"""With a limit that values of the cases' size reach."""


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
    rows = 2 * inner if options.get("gated", True) else inner
    return lambda make: {
        "x": make.randn(tokens, hidden),
        "w_gate_up": make.randn(experts, rows, hidden).mul_(max(hidden, 1) ** -0.5),
        "w_down": make.randn(experts, hidden, inner).mul_(max(inner, 1) ** -0.5),
        "ids": choices(make, tokens, k, experts),
        "weights": make.randn(tokens, k, dtype=torch.float32),
        **options,
    }


def in_fp8(arguments: Arguments) -> Arguments:
    """The same call with FP8 experts, whose blocks' scales are far apart."""

    def quantised(make: Inputs) -> dict[str, Any]:
        given = arguments(make)
        for matrix, scale in zip(_MATRICES, _SCALES, strict=True):
            experts, rows, width = given[matrix].shape
            noise = make.randn(experts, -(-rows // 128), -(-width // 128), dtype=torch.float32)
            given[scale] = (noise > 0) * (1.4 / 256) + 0.3 / 256
            given[matrix] = (given[matrix] * 256).to(FP8)
        return given

    return quantised


def biased(arguments: Arguments) -> Arguments:
    def with_biases(make: Inputs) -> dict[str, Any]:
        given = arguments(make)
        pairs = zip(_BIASES, _MATRICES, strict=True)
        return given | {bias: make.randn(*given[matrix].shape[:2]) for bias, matrix in pairs}

    return with_biases


def in_4_bits(arguments: Arguments, group_size: int | None = None) -> Arguments:
    """The same call with random experts in MXFP4, or with a `group_size` in INT4."""

    def quantised(make: Inputs) -> dict[str, Any]:
        given = arguments(make)
        for matrix, scale in zip(_MATRICES, _SCALES, strict=True):
            experts, n, k = given[matrix].shape
            if group_size is None:
                given[matrix], given[scale] = random_mxfp4(make, experts, n, k)
            else:
                each = [random_weight(make, n, k, group_size) for _ in range(experts)]
                given[matrix] = torch.stack([weight["codes"] for weight in each])
                given[scale] = torch.stack([weight["scales"] for weight in each])
        return given | ({"group_sizes": (group_size,) * 2} if group_size else {})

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
        for name in given.keys() & {*_MATRICES, *_BIASES}:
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
    for group in (_gate_cases, _fp8_cases, _4_bit_cases):
        yield from group()


def _gate_cases() -> Iterator[Case]:
    small = biased(mixture(13, **GPT_OSS))
    yield Case("basic", "gpt_oss", small, _TRAINING | Check.REPEATABILITY)
    stored_so = viewed(small, column_major, *_MATRICES)
    yield Case("views", "gpt_oss_transposed", viewed(stored_so, every_other, *_BIASES), _TRAINING)
    yield Case("ragged", "gpt_oss_11_of_13", biased(mixture(5, 11, 13, 72, 40, **GPT_OSS)))
    yield Case("poison", "gpt_oss_unused_expert", _poisoned(small), _TRAINING)
    yield Case("empty", "gpt_oss_no_tokens", biased(mixture(0, **GPT_OSS)), _TRAINING)
    large = biased(mixture(2000, 4, 32, 2880, 1096, **GPT_OSS))
    yield Case("ragged", "gpt_oss_2000_tokens", large, _TRAINING, hardware=True)
    yield Case("basic", "gpt_oss_replay", small, Check.STREAMS, then=[small])
    yield Case("basic", "clamped", mixture(13, limit=1.0), _TRAINING)
    squared = mixture(9, inner=50, gated=False, activation="relu2")
    yield Case("ragged", "no_gate", squared, _TRAINING)


def _4_bit_cases() -> Iterator[Case]:
    small = in_4_bits(biased(mixture(13, hidden=160, inner=96, **GPT_OSS)))
    yield Case("basic", "mxfp4", small, _TRAINING | Check.REPEATABILITY)
    yield Case("basic", "mxfp4_float16", in_4_bits(mixture(5)), dtypes=(torch.float16,))
    yield Case("ragged", "mxfp4_150_tokens", in_4_bits(mixture(150, 2, 3, 96, 32)))
    marked = _routed(small, lambda ids: with_marks(ids, 4))
    yield Case("no_keys", "mxfp4_skipped_ids", marked, known=[Known("out", 0.0, 0)])
    strays = _routed(small, partial(with_strays, experts=4))
    yield Case("bad_values", "mxfp4_stray_ids", strays, OUT_OF_RANGE)
    not_a_number = replaced(small, "down_scale", (2, 5, slice(1, 2)), [255])
    yield Case("extreme", "mxfp4_scale_of_nan", not_a_number, gives_nan=True)
    large = viewed(in_4_bits(mixture(5)), lambda scales: scales + 8, "gate_up_scale")
    faint = viewed(large, lambda x: x / 256, "x")
    yield Case("extreme", "mxfp4_scales_over_2", faint, dtypes=HALVES, hardware=True)
    yield Case("views", "mxfp4", viewed(small, misaligned, *_MATRICES, *_SCALES))
    yield Case("empty", "mxfp4_no_tokens", in_4_bits(mixture(0)), _TRAINING)
    yield Case("basic", "mxfp4_replay", small, Check.STREAMS, then=[marked])
    later = in_4_bits(biased(mixture(9, hidden=160, inner=96, **GPT_OSS)))
    yield Case("basic", "mxfp4_sizes", small, Check.TRACING, then=[later])

    grouped = in_4_bits(mixture(13, hidden=208, inner=80), 32)
    yield Case("ragged", "int4", grouped, _TRAINING | Check.REPEATABILITY)
    yield Case("views", "int4", viewed(grouped, every_other, *_MATRICES, *_SCALES))
    yield Case("ragged", "int4_150_tokens", in_4_bits(mixture(150, 2, 3, 160, 48), 128))
    for name, size in (("mxfp4", None), ("int4", 128)):
        large = in_4_bits(mixture(1000, 4, 9, 2880, 352), size)
        yield Case("ragged", f"{name}_1000_tokens", large, _TRAINING, hardware=True)
        for tokens in (3, 40, 200, 700):
            many = in_4_bits(mixture(tokens, 6, 70, 1120, 416), size)
            yield Case("ragged", f"{name}_{tokens}_tokens_6_of_70", many, hardware=True)
        few = in_4_bits(mixture(16, 2, 9, 160, 96), size)
        crowded = _routed(few, lambda ids: with_marks(ids.clamp(7), 9))
        yield Case("ragged", f"{name}_crowded_experts", crowded, hardware=True)
    for name, form in (("gpt_oss", GPT_OSS), ("no_gate", {"gated": False, "activation": "relu2"})):
        formed = in_4_bits(biased(mixture(13, hidden=208, inner=80, **form)), 32)
        yield Case("ragged", f"int4_{name}", formed, hardware=True)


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
    ungated = mixture(13, hidden=256, inner=256, gated=False, activation="relu2")
    yield Case("basic", "fp8_no_gate", in_fp8(ungated))
    yield Case("empty", "fp8_no_tokens", in_fp8(mixture(0)))
    yield Case("basic", "fp8_replay", small, Check.STREAMS, then=[marked])


def moe_workloads() -> Iterator[Workload]:
    peers = {"sort and _grouped_mm": _sort_and_multiply}
    for tokens, floor in ((4096, 1.4), (32, 1.2)):
        yield Workload(f"8 of 128, H=2048, I=768, {tokens} tokens", _layer(tokens), peers, floor)
    yield Workload("backward, 4096 tokens", _layer(4096), peers, backward=True)
    for tokens in (1, 32):
        packed = in_4_bits(mixture(tokens, 4, 32, 2880, 2880))
        name = f"MXFP4, 4 of 32, H=I=2880, {tokens} tokens"
        yield Workload(name, packed, {"the same in bfloat16": _moe}, 2.2, for_peers=_in_bfloat16)


def _in_bfloat16(given: dict[str, Any]) -> dict[str, Any]:
    dense = {name: x for name, x in given.items() if name not in _SCALES}
    for matrix, scale in zip(_MATRICES, _SCALES, strict=True):
        dense[matrix] = mxfp4.dequantize(given[matrix], given[scale], torch.bfloat16)
    return dense


def _moe(**given: Any) -> Tensor:
    return run_by_name(current_selection(), "moe", **given)[0]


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
