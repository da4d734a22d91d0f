"""Cases and workloads for `linear_attention`, `gated_delta_rule`, and their backwards."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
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
from tileops_core.specs.attention.inputs import QKV, first_repeated
from tileops_core.specs.attention.peers import SOFTMAX_RIVAL, flash_linear_attention
from tileops_core.specs.subquadratic.inputs import edited, recurrent
from tileops_core.specs.subquadratic.layout_cases import (
    channel_cases,
    layout_cases,
    normalized_cases,
)

Call = Callable[..., Arguments]

_ALL = slice(None)
_TENSORS = (*QKV, "log_decay", "beta", "state")
_TRAINING = Check.VALUES | Check.GRADIENTS
_FLOAT16_OVERFLOWS: dict[str, Any] = {"dtypes": (torch.float16,), "overflows": True}


def linear_attention_cases() -> Iterator[Case]:
    yield from _shared(recurrent, _TRAINING)
    yield from layout_cases(recurrent)
    long = recurrent(1, 800, 1, 16, 24, decay=0.003, group=2)
    yield Case("ragged", "grouped_segments", long)
    for length in (1, 150):
        yield Case("basic", f"no_decay_{length}", recurrent(2, length, decay=None), _TRAINING)
    for unused in ("out", "final_state"):
        yield Case("basic", f"unused_{unused}", recurrent(1, 70), Check.GRADIENTS, unused=(unused,))
    yield Case("basic", "growth", recurrent(1, 100, decay=-0.02), _TRAINING)

    # So few heads that a kernel may cut the sequence into segments.
    for name, state in (("segments", True), ("segments_no_state", False)):
        yield Case(
            "ragged", name, recurrent(2, 1190, 1, 16, 24, decay=0.003, state=state), _TRAINING
        )

    counting = recurrent(1, 200, decay=None, state=False, scale=1 / 64)
    for name in QKV:
        counting = edited(counting, name, ..., 1.0)
    known = [Known("out", _positions), Known("final_state", 200.0)]
    yield Case("ragged", "count_tokens", counting, known=known)

    # The state reaches 133,120, and the outputs 1,065.
    piling = recurrent(1, 130, decay=None, state=False)
    for name, value in (("q", 1e-3), ("k", 32.0), ("v", 32.0)):
        piling = edited(piling, name, ..., value)
    yield Case("extreme", "state_grows_past_float16", piling, **_FLOAT16_OVERFLOWS)
    scores = _scaled(recurrent(1, 130, state=False), q=300.0, k=300.0, v=1e-3)
    yield Case("extreme", "scores_past_float16", scores, **_FLOAT16_OVERFLOWS)
    # `dq` is as large as the state, so only a small scale keeps it in range.
    large = _scaled(recurrent(1, 130, scale=2.0**-10), state=1e5)
    yield Case("extreme", "grad_state_past_float16", large, Check.GRADIENTS, **_FLOAT16_OVERFLOWS)
    forgotten = _forgetting_nan(recurrent(2, 1190, 1, 16, 24, decay=0.003))
    yield Case("poison", "forgotten_state_segments", forgotten, _TRAINING)


def gated_delta_rule_cases() -> Iterator[Case]:
    """No kernel has a backward pass in float16."""
    for case in _delta_rule_cases():
        if Check.GRADIENTS in case.checks and torch.float16 in case.dtypes:
            checks = case.checks & ~Check.GRADIENTS
            yield replace(case, dtypes=(torch.float16,), checks=checks)
            yield replace(case, dtypes=(torch.bfloat16,))
        else:
            yield case


def _delta_rule_cases() -> Iterator[Case]:
    call = partial(recurrent, delta=True)
    yield from _shared(call, _TRAINING)
    for group in (layout_cases, normalized_cases, channel_cases):
        yield from group(call)
    for unused in ("out", "final_state"):
        yield Case("basic", f"unused_{unused}", call(1, 70), Check.GRADIENTS, unused=(unused,))
    wide = call(7, 333, 5, 96, 200, group=2)
    yield Case("ragged", "wide_values", wide, _TRAINING | Check.CONFIGS, hardware=True)
    some = edited(call(1, 70), "beta", (_ALL, [0, 1, 31, 32, 50, 69]), 0.0)
    yield Case("extreme", "some_betas_0", some, _TRAINING)
    unchanged = [Known("final_state", lambda given: given["state"])]
    yield Case("basic", "beta_0", edited(call(1, 70, decay=0.0), "beta", ..., 0.0), known=unchanged)
    yield Case("extreme", "beta_2", edited(call(1, 150), "beta", ..., 2.0), _TRAINING)

    # Every token overwrites the one key, and reads its own value back.
    one_key = edited(call(1, 150, decay=0.0, state=False, scale=1.0), "beta", ..., 1.0)
    for name in "qk":
        one_key = edited(edited(one_key, name, ..., 0.0), name, (..., 3), 1.0)
    yield Case("extreme", "one_key", one_key)
    whole = viewed(one_key, torch.round, "v")
    yield Case("extreme", "one_key_whole", whole, known=[Known("out", lambda given: given["v"])])
    # The same with nothing that is exact in 16 bits: any key, and random gates.
    for name, decay in (("same_key", 0.0), ("same_key_fading", 0.05)):
        same = viewed(call(1, 160, decay=decay, state=False), first_repeated(1), "q", "k")
        for label, given in ((name, same), (f"{name}_beta_1", edited(same, "beta", ..., 1.0))):
            yield Case("extreme", label, given, _TRAINING, cancels=decay == 0)


def _positions(given: dict[str, Any]) -> Tensor:
    return torch.arange(1, given["q"].shape[1] + 1)[:, None, None]


def _shared(call: Call, checks: Check) -> Iterator[Case]:
    for group in (_shapes, _decays, _ranges, _views, _large, _sequences):
        yield from group(call, checks)


def _shapes(call: Call, checks: Check) -> Iterator[Case]:
    for length in (1, 150):
        yield Case("basic", f"length_{length}", call(2, length), checks, HALVES)
        yield Case("basic", f"no_state_{length}", call(1, length, state=False, scale=-0.3), checks)
        yield Case("basic", f"narrow_gates_{length}", call(1, length, narrow_gates=True), checks)
    for length in (2, 63, 64, 65, 296):
        yield Case("ragged", f"length_{length}", call(1, length), checks)
    for dim, v_dim in ((8, 24), (96, 72), (128, 128), (256, 40)):
        for length in (1, 70):
            yield Case("ragged", f"D{dim}_{v_dim}_{length}", call(1, length, 1, dim, v_dim), checks)
    yield Case("ragged", "9_heads", call(1, 40, 9, 16), checks)
    yield Case("ragged", "configs", call(1, 100), Check.CONFIGS)
    yield Case("empty", "no_sequences", call(0, 5), checks)
    unchanged = [Known("final_state", lambda given: given["state"])]
    yield Case("empty", "no_tokens", call(2, 0), checks, known=unchanged)


def _decays(call: Call, checks: Check) -> Iterator[Case]:
    for name, steep in (("100", -100.0), ("inf", -torch.inf)):
        some = edited(call(1, 200), "log_decay", (_ALL, [0, 5, 6, 63, 128, 190]), steep)
        yield Case("extreme", f"some_decays_{name}", some, checks)
        for length in (1, 130):
            every = edited(call(1, length), "log_decay", ..., steep)
            yield Case("extreme", f"every_decay_{name}_{length}", every)
    # The gradient of log_decay is e^-20 of the terms that a careless formula would subtract.
    yield Case("extreme", "every_decay_20", edited(call(1, 130), "log_decay", ..., -20.0), checks)
    yield Case("extreme", "uneven_decays", call(1, 130, decay=5.0), checks)


def _scaled(base: Arguments, **factors: float) -> Arguments:
    return lambda make: {n: x * factors[n] if n in factors else x for n, x in base(make).items()}


def _forgetting_nan(base: Arguments) -> Arguments:
    return edited(edited(base, "state", ..., torch.nan), "log_decay", (_ALL, 0), -torch.inf)


def _ranges(call: Call, checks: Check) -> Iterator[Case]:
    for length in (1, 130):
        yield Case("poison", f"forgotten_state_{length}", _forgetting_nan(call(1, length)), checks)
        large = _scaled(call(1, length), state=1e5, q=1e-3)
        yield Case("extreme", f"state_past_float16_{length}", large, **_FLOAT16_OVERFLOWS)
    tiny = _scaled(call(1, 130), state=1e-8, v=0.0, q=1e4)
    yield Case("extreme", "state_below_float16", tiny, **_FLOAT16_OVERFLOWS)
    # Beside such a state, the values that follow a reset would be lost in float16.
    reset = edited(_scaled(call(1, 20), state=1e7, q=1e-3), "log_decay", (_ALL, 9), -torch.inf)
    yield Case("extreme", "reset_after_a_huge_state", reset, **_FLOAT16_OVERFLOWS)


def _fused(base: Arguments) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        given = base(make)
        parts = torch.cat([given[name] for name in QKV], 2).chunk(3, 2)
        return given | dict(zip(QKV, parts, strict=True))

    return arguments


def _views(call: Call, checks: Check) -> Iterator[Case]:
    for length in (1, 70):
        base = call(2, length)
        for view in (amid_poison, misaligned, every_other):
            yield Case("views", f"{view.__name__}_{length}", viewed(base, view, *_TENSORS), checks)
        yield Case("views", f"heads_first_{length}", viewed(base, heads_first, *_TENSORS), checks)
    yield Case("views", "fused", _fused(call(2, 70)), checks)
    shared = viewed(call(2, 70), first_repeated(2), "q", "k", "log_decay")
    yield Case("views", "shared_by_heads", shared, checks)


def _large(call: Call, checks: Check) -> Iterator[Case]:
    for name, arguments in (
        ("many_heads", call(5, 200, 32, 128)),
        ("long", call(1, 3000, 2, 128, decay=0.005)),
        ("D256", call(2, 200, 3, 256)),
    ):
        yield Case("ragged", name, arguments, checks | Check.CONFIGS, hardware=True)
    yield Case(
        "huge", "tokens", call(2**31 // (130 * 32 * 128) + 3, 130, 32, 128, 8), batched=_TENSORS
    )
    yield Case("huge", "states", call(2**31 // (8 * 128 * 128) + 3, 1, 8, 128), batched=_TENSORS)


def _sequences(call: Call, checks: Check) -> Iterator[Case]:
    yield Case("basic", "bits", call(1, 130), Check.REPEATABILITY)
    traced = [viewed(call(2, length, 2, 16), heads_first, "q") for length in (9, 66)]
    yield Case("basic", "sizes", traced[0], Check.TRACING, then=traced[1:])
    for length in (1, 130):
        replay = call(2, length)
        yield Case("basic", f"replay_{length}", replay, Check.STREAMS, then=[replay, replay])
    for name, stride in (("sweep", 59), ("full_sweep", 7)):
        first, *later = (
            call(1 + length % 9, length, 1, 16, scale=1 / length)
            for length in range(2, 301, stride)
        )
        yield Case("basic", name, first, Check.COMPILE_STORM, then=later, hardware=stride == 7)


def _for_backward(base: Arguments, **options: bool) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        given = base(make)
        wide = torch.promote_types(make.dtype, torch.float32)
        grad_state = make.randn(*given["state"].shape, dtype=wide)
        grads = {"grad": make.randn(*given["v"].shape), "grad_state": grad_state}
        return given | grads | options

    return arguments


def linear_attention_backward_cases() -> Iterator[Case]:
    after = partial(_for_backward, decay_gradient=True)
    yield from backward_only(linear_attention_cases(), after)
    yield Case("basic", "fixed_decay", _for_backward(recurrent(2, 70), decay_gradient=False))
    base = after(recurrent(2, 70))
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(base, view, "grad", "grad_state"))
    huge = after(recurrent(2**31 // (130 * 32 * 128) + 3, 130, 32, 128, 8))
    yield Case("huge", "tokens", huge, batched=(*_TENSORS, "grad", "grad_state"))


def gated_delta_rule_backward_cases() -> Iterator[Case]:
    yield from backward_only(gated_delta_rule_cases(), _for_backward)
    base = _for_backward(recurrent(2, 70, delta=True))
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(base, view, "grad", "grad_state"))
    packed = _for_backward(recurrent(1, 96, 1, delta=True, group=2, lengths=(70, 1, 25)))
    for name in (*QKV, "grad", "log_decay", "beta"):
        packed = edited(packed, name, (0, 70), torch.nan)
    yield Case("poison", "packed_beside_nan", packed, gives_nan=True)
    huge = _for_backward(recurrent(2**31 // (130 * 32 * 128) + 3, 130, 32, 128, 8, delta=True))
    yield Case("huge", "tokens", huge, batched=(*_TENSORS, "grad", "grad_state"))


def linear_attention_workloads() -> Iterator[Workload]:
    prefill = partial(recurrent, heads=32, dim=128, state=False)
    yield Workload("4x8192 32 D128", prefill(4, 8192), floor=4.0, rivals=SOFTMAX_RIVAL)
    # Ten times the length should take ten times as long.
    yield Workload("4x2048 32 D128", prefill(4, 2048), rivals=SOFTMAX_RIVAL)
    yield Workload("4x20480 32 D128", prefill(4, 20480))
    yield Workload("1x8192 32 D128", prefill(1, 8192), rivals=SOFTMAX_RIVAL)
    yield Workload("backward 4x2048 32 D128", prefill(4, 2048), backward=True)
    yield Workload("decode 128 32 D128", recurrent(128, 1, 32, 128))


def gated_delta_rule_workloads() -> Iterator[Workload]:
    prefill = recurrent(4, 8192, 32, 128, delta=True, state=False)
    yield Workload("4x8192 32 D128", prefill, rivals=SOFTMAX_RIVAL)
    yield Workload("backward 4x8192 32 D128", prefill, backward=True)
    yield Workload("decode 128 32 D128", recurrent(128, 1, 32, 128, delta=True))
    prompts = partial(recurrent, length=8192, dim=128, delta=True, state=False)
    grouped = partial(prompts, heads=16, group=2)
    channels = partial(prompts, heads=32, channels=True)
    for name, arguments, floor, microseconds in (
        ("4x8192 16/32 D128", grouped(4), 2.8, (1802, 1620)),
        ("1x8192 16/32 D128", grouped(1), 1.3, (537, 517)),
        ("1x8192 16 D128", prompts(1, heads=16), 1.3, (309, 296)),
        ("backward 4x8192 16/32 D128", grouped(4), 1.4, (5085, 4316)),
        ("4x8192 32 D128, a decay for each channel", channels(4), 1.5, (3640, 3121)),
        ("1x8192 32 D128, a decay for each channel", channels(1), 1.2, (1089, 983)),
    ):
        recorded, backward = flash_linear_attention(*microseconds), name.startswith("backward")
        yield Workload(name, arguments, floor=floor, recorded=recorded, backward=backward)
    packed = grouped(1, length=32768, lengths=(700, 3000, 396) * 8, normalize_qk=True)
    yield Workload("packed 32768 16/32 D128, normalised", packed)
    yield Workload("backward packed 32768 16/32 D128, normalised", packed, backward=True)
