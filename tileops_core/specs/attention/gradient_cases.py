"""Conformance cases for the gradients of dense `attention`.

A backward program is slow to compile, so they keep to ten: heads of 64 with and without `lse`,
with every option, and deterministic with lengths; heads of 128 in each dtype, and deterministic;
and three other head sizes. `_few_keys` adds more, on hardware only.
"""

from collections.abc import Callable, Iterator
from functools import partial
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
    Kind,
    Known,
    amid_poison,
    every_other,
    heads_first,
    misaligned,
    viewed,
)
from tileops_core.spec import Spec
from tileops_core.specs.attention.base import GRADIENTS
from tileops_core.specs.attention.inputs import (
    LENGTHS,
    MIXED_LENGTHS,
    QKV,
    dense,
    first_repeated,
    for_backward,
    fused,
)

_every_option = partial(dense, 4, 150, 300, (4, 2), softcap=3.0, sinks=True, **MIXED_LENGTHS)
_with_lengths = partial(dense, causal=True, deterministic=True)


def _of_out(kind: Kind, name: str, arguments: Arguments, **fields: Any) -> Case:
    fields = {"checks": Check.GRADIENTS, **fields}
    return Case(kind, f"grad_{name}", arguments, unused=("lse",), **fields)


def _of_both(kind: Kind, name: str, arguments: Arguments, **fields: Any) -> Case:
    return Case(kind, f"grad_lse_{name}", arguments, **{"checks": Check.GRADIENTS, **fields})


def gradient_cases() -> Iterator[Case]:
    for group in (_shapes, _options, _lengths, _views, _large, _same_bits):
        yield from group()


def _shapes() -> Iterator[Case]:
    yield _of_out("basic", "mha", dense(2, 128, 128, (2, 2)))
    yield _of_out("basic", "gqa_d128", dense(1, 256, 256, (4, 2), 128, causal=True), dtypes=HALVES)
    yield _of_out("ragged", "d128", dense(1, 130, 270, dim=128))
    for dim, v_dim in ((40, 72), (192, 128), (256, 256)):
        arguments = dense(1, 150, 203, dim=dim, v_dim=v_dim, causal=True)
        yield _of_out("ragged", f"d{dim}_dv{v_dim}", arguments)
    for name, causal in (("full", False), ("causal", True)):
        for queries, keys in ((1, 300), (3, 129), (63, 65), (129, 127), (257, 385)):
            arguments = dense(2, queries, keys, causal=causal)
            yield _of_out("ragged", f"{name}_{queries}x{keys}", arguments)
        yield _of_out("ragged", f"{name}_9_heads_over_3", dense(1, 70, 70, (9, 3), causal=causal))
    for name, sizes in (("no_batch", (0, 4, 4)), ("no_queries", (2, 0, 4)), ("sk_0", (2, 5, 0))):
        yield _of_both("empty", name, dense(*sizes, sinks=True))
    for queries, keys in ((5, 2), (300, 20)):
        arguments = dense(1, queries, keys, causal=True)
        yield _of_out("no_keys", f"causal_{queries}x{keys}", arguments)
        yield _of_both("no_keys", f"causal_{queries}x{keys}", arguments)


def _options() -> Iterator[Case]:
    for left, right in ((17, 0), (128, 0), (40, 70), (-1, 5), (3, -1), (2**40, 2**40)):
        yield _of_out("ragged", f"window_{left}_{right}", dense(1, 200, 333, window=(left, right)))
    yield _of_out("no_keys", "window_before_keys", dense(1, 150, 20, window=(4, 2)))
    yield _of_out("ragged", "window_past_keys", dense(1, 20, 400, window=(30, 0)))
    for scale in (0.3, -0.2, 0.0):
        yield _of_both("basic", f"scale_{scale}", dense(1, 150, 150, causal=True, scale=scale))
    yield _of_both("ragged", "window_0_0", dense(1, 150, 150, window=(0, 0)))
    yield _of_both("basic", "alone", dense(2, 70, 135, (4, 2), causal=True), unused=("out",))

    for name, options in (
        ("full", {}),
        ("causal", {"causal": True}),
        ("window", {"window": (50, 3)}),
        ("strong_cap", {"scale": 0.5}),
        ("weak_cap", {"softcap": 50.0}),
        ("negative_scale", {"scale": -0.2}),
    ):
        yield _of_both("poison", f"every_option_{name}", _every_option(**options))
    for name, change in (
        ("large_sinks", lambda sinks: sinks * 100),
        ("sinks_of_minus_inf", lambda sinks: torch.full_like(sinks, -torch.inf)),
    ):
        yield _of_both("extreme", name, viewed(_every_option(causal=True), change, "sinks"))

    def far_below_0(make: Inputs) -> dict[str, Any]:
        # A key past the end scores 0, and the exponential of that less lse overflows.
        ones = {"q": make.integers(1, 1, 1, 150, 2, 64), "scale": -4.0}
        k = make.integers(1, 1, 1, 270, 1, 64)
        return {**ones, "k": k, "v": make.randn(1, 270, 1, 64)}

    yield _of_both("extreme", "logits_far_below_0", far_below_0)
    for queries in (8, 150):
        for size, dtype in ((1e3, torch.bfloat16), (1e4, torch.float16), (1e5, torch.bfloat16)):
            huge = viewed(
                dense(1, queries, 150, causal=True), partial(torch.mul, other=size), "q", "k"
            )
            yield Case(
                "extreme", f"{queries}_queries_of_{size:.0f}", huge, dtypes=(dtype,), overflows=True
            )


def _lengths() -> Iterator[Case]:
    yield _of_out("poison", "ragged_lengths", _with_lengths(4, 150, 300, **MIXED_LENGTHS))
    left = _with_lengths(2, 10, 10, q_len=[10, 10], kv_start=[3, 0], kv_len=[10, 10])
    yield _of_out("no_keys", "left_padding", left)
    right = _with_lengths(1, 10, 10, q_len=[7], kv_start=[0], kv_len=[7])
    yield _of_out("no_keys", "right_padding", right)
    empty: dict[str, Any] = {"q_len": [0, 9, 9], "kv_start": [0, 0, 135], "kv_len": [9, 0, 3]}
    yield _of_out("no_keys", "empty_ranges", _with_lengths(3, 9, 140, **empty))
    beyond: dict[str, Any] = {
        "q_len": [21, 2**31 - 1, -1],
        "kv_start": [-5, 3, 2**31 - 1],
        "kv_len": [71, 2**31 - 1, -(2**31)],
    }
    arguments = viewed(_with_lengths(3, 20, 70, **beyond), amid_poison, *QKV)
    yield Case("bad_values", "lengths", arguments, OUT_OF_RANGE)


def _views() -> Iterator[Case]:
    base = dense(2, 70, 135, (4, 2), causal=True)
    yield _of_out("views", "fused_projection", fused)
    for view in (heads_first, amid_poison, misaligned, every_other):
        yield _of_out("views", view.__name__, viewed(base, view, *QKV))
    yield _of_out("views", "k_unlike_v", viewed(base, heads_first, "k"))
    yield _of_out("views", "kv_expanded_over_batch", viewed(base, first_repeated(0), "k", "v"))
    narrow = dense(1, 70, 70, dim=40, v_dim=72, causal=True)
    yield _of_out("poison", "past_d40", viewed(narrow, amid_poison, *QKV))


def _large() -> Iterator[Case]:
    lengths: dict[str, Any] = {
        "q_len": [1100, 1, 640, 0, 1025],
        "kv_start": [0, 900, 129, 0, 1],
        "kv_len": [1500, 1301, 769, 40, 1026],
    }
    for name, arguments in (
        ("causal_2000_d128", dense(2, 2000, 2000, (8, 2), 128, causal=True)),
        ("full_1100x3001_d64", dense(1, 1100, 3001, (8, 8))),
        ("window_2000_d128", dense(1, 2000, 2000, (8, 2), 128, window=(500, 0))),
        ("causal_1100_d192_dv128", dense(1, 1100, 1100, (16, 16), 192, v_dim=128, causal=True)),
        ("causal_1100_d256", dense(1, 1100, 1100, (16, 8), 256, causal=True)),
        ("mixed_lengths", _with_lengths(5, 1100, 1500, (8, 2), **lengths)),
        ("mixed_lengths_d64", dense(5, 1100, 1500, (16, 8), causal=True, **lengths)),
        ("70000_sequences", dense(70000, 2, 3, causal=True)),
    ):
        yield _of_out("ragged", name, arguments, hardware=True)
    loaded = dense(5, 1100, 1500, (8, 2), window=(300, 0), softcap=3.0, sinks=True, **lengths)
    yield _of_both("ragged", "every_option_1100", loaded, hardware=True)


def _same_bits() -> Iterator[Case]:
    exact = partial(dense, dim=128, causal=True, deterministic=True)
    same_bits = Check.REPEATABILITY | Check.BATCH_INVARIANCE
    for name, arguments, checks, hardware in (
        ("prefill", exact(3, 70, 200), same_bits | Check.GRADIENTS, False),
        ("decode", exact(3, 1, 300), same_bits, False),
        ("1024", exact(2, 1024, 1024, (16, 4)), Check.REPEATABILITY | Check.GRADIENTS, True),
        # Late queries skip the first keys, and early ones see none.
        (
            "window",
            exact(2, 1300, 1001, (4, 2), window=(200, 0)),
            same_bits | Check.GRADIENTS,
            True,
        ),
        ("prefill_2000", exact(32, 2000, 2000, (4, 2)), same_bits, True),
        ("decode_2000", exact(32, 1, 2000, (32, 8)), same_bits, True),
    ):
        fields = {"checks": checks, "batched": QKV, "hardware": hardware}
        yield _of_out("basic", f"deterministic_{name}", arguments, **fields)
    ragged = _with_lengths(4, 150, 300, **MIXED_LENGTHS)
    yield _of_out(
        "basic", "deterministic_lengths", ragged, checks=same_bits, batched=(*QKV, *LENGTHS)
    )


def backward_cases(forward: Spec) -> Iterator[Case]:
    """For `attention_backward`: what the forward's gradient checks leave out."""
    call = partial(for_backward, forward)
    padded = call(_with_lengths(1, 10, 10, q_len=[7], kv_start=[0], kv_len=[7]))
    zeros = [Known(name, 0.0, (0, slice(7, None))) for name in ("dq", "dk", "dv")]
    yield Case("poison", "padding_of_grad", padded, known=zeros)
    loaded = call(_every_option(causal=True), grad_lse=True)
    yield Case("poison", "padding_of_grad_every_option", loaded)
    yield Case(
        "no_keys",
        "causal_5x2",
        call(dense(1, 5, 2, causal=True)),
        known=[Known("dq", 0.0, (0, slice(3)))],
    )
    small = call(dense(2, 70, 135, (4, 2), causal=True), grad_lse=True)
    for view in (heads_first, amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, "grad", "out", "lse", "grad_lse"))
    yield Case("ragged", "d128", call(dense(1, 200, 333, dim=128, causal=True)), Check.CONFIGS)

    yield from _few_keys(call)

    traced = [call(dense(2, size, size, causal=True)) for size in (20, 70)]
    yield Case("basic", "sizes", traced[0], Check.TRACING, then=traced[1:])
    later = {**MIXED_LENGTHS, "q_len": [0, 150, 3, 149], "kv_len": [5, 300, 299, 201]}
    replays = [call(_every_option(causal=True, **later), grad_lse=True), loaded]
    yield Case("basic", "replay", loaded, Check.STREAMS, then=replays)
    first, *sweep = (
        call(dense(1 + size % 3, size, size + 9, causal=True, scale=1 / (7 + size)))
        for size in range(2, 301, 59)
    )
    yield Case("basic", "sweep", first, Check.COMPILE_STORM, then=sweep)

    def huge(make: Inputs) -> dict[str, Any]:
        """Sequences far apart in one buffer, so that only the offsets are large."""
        given = call(dense(4, 130, 130, dim=128, causal=True))(make)
        names = ("grad", "q", "k", "v", "out")
        buffer = given["q"].new_empty(4, 3 << 28)
        slots = buffer[:, : 5 << 16].unflatten(1, (5, -1)).unbind(1)
        for name, slot in zip(names, slots, strict=True):
            tensor = given[name]
            given[name] = slot[:, : tensor[0].numel()].view(tensor.shape).copy_(tensor)
        return given

    yield Case(
        "huge",
        "offsets",
        huge,
        excerpts=lambda given: [Excerpt(given, dict.fromkeys(GRADIENTS, ...))],
    )


def _few_keys(call: Callable[..., Arguments]) -> Iterator[Case]:
    """Long walks over few tiles of keys, which a kernel may share among blocks."""
    lengths: dict[str, Any] = {"q_len": [900, 0, 513], "kv_start": [0, 5, 131]}
    loaded = {**lengths, "kv_len": [700, 40, 600], "window": (400, 9), "sinks": True}
    for dim, v_dim in ((40, 72), (64, 64), (120, 56), (128, 128), (192, 128), (256, 256)):
        arguments = call(dense(2, 1100, 777, (6, 2), dim, v_dim=v_dim, causal=True))
        yield Case("ragged", f"few_keys_d{dim}", arguments, Check.CONFIGS, hardware=True)
    mla = call(dense(1, 1100, 1100, (2, 2), 192, v_dim=128))
    yield Case("ragged", "few_keys_mla", mla, dtypes=HALVES, hardware=True)
    for name, dim, v_dim, softcap in (
        ("d64", 64, 64, 3.0),
        ("d184", 184, 64, None),
        ("d192_softcap", 192, 128, 3.0),
        ("dv200", 64, 200, None),
    ):
        arguments = dense(3, 900, 700, (3, 1), dim, v_dim=v_dim, softcap=softcap, **loaded)
        arguments = call(viewed(arguments, amid_poison, *QKV), grad_lse=True)
        yield Case("poison", f"few_keys_{name}", arguments, Check.CONFIGS, hardware=True)
