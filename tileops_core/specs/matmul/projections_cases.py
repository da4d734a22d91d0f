"""Cases for `joined_gemm`, `gated_gemm` and `gated_mlp`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
    Inputs,
    amid_poison,
    column_major,
    misaligned,
    viewed,
)
from tileops_core.specs.matmul.gemm_cases import with_residual

_TRAINING = Check.VALUES | Check.GRADIENTS


def _joined(rows: Sequence[int], widths: Sequence[int], k: int, biased: str = "") -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        given = {"a": make.randn(*rows, k)}
        for i, n in enumerate(widths):
            given[f"b{i}"] = make.randn(n, k) * max(k, 1) ** -0.5
            if str(i) in biased:
                given[f"bias{i}"] = make.randn(n)
        return given

    return arguments


def _gated(rows: Sequence[int], n: int, k: int, down: bool = False, **options: Any) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        given = {name: make.randn(n, k) * max(k, 1) ** -0.5 for name in ("gate", "up")}
        if down:
            given["down"] = make.randn(k, n) * max(n, 1) ** -0.5
        return {"a": make.randn(*rows, k), **given, **options}

    return arguments


def joined_gemm_cases() -> Iterator[Case]:
    few, many = _joined((3, 1), (136, 40, 40), 264), _joined((2, 132), (264, 72, 72), 72)
    yield Case("basic", "decode", few, Check.VALUES | Check.CONFIGS, HALVES)
    yield Case("basic", "prompt", many, _TRAINING | Check.REPEATABILITY)
    yield Case("basic", "two_biases", _joined((264,), (264, 72, 72), 72, "02"), _TRAINING)
    yield Case("ragged", "odd_widths", _joined((259,), (111, 1, 50), 77))
    step = _joined((7,), (111, 1, 50), 2120, "02")
    yield Case("ragged", "decode_odd_widths", step, Check.VALUES | Check.CONFIGS, hardware=True)
    yield Case("views", "decode_amid_poison", viewed(few, amid_poison, "a", "b0", "b1", "b2"))
    yield Case("ragged", "few_tiles_and_long_k", _joined((3,), (16, 8, 8), 4104))
    for view in (amid_poison, misaligned, column_major):
        yield Case("views", view.__name__, viewed(many, view, "a", "b1"))
    yield Case("empty", "no_rows", _joined((0,), (16, 8, 8), 32, "012"), _TRAINING)
    yield Case("basic", "sizes", many, Check.TRACING, then=[_joined((3, 99), (264, 72, 72), 72)])
    yield Case("basic", "replay", few, Check.STREAMS, then=[few] * 2)
    sweep = [_joined((m,), (64, 32, 32), 64) for m in range(2, 301, 37)]
    yield Case("basic", "sweep", sweep[0], Check.COMPILE_STORM, then=sweep[1:])
    for m in (1, 640, 4099):
        llama = _joined((m,), (4096, 1024, 1024), 4096)
        yield Case("basic", f"llama_{m}_rows", llama, Check.VALUES | Check.CONFIGS, hardware=True)


def gated_gemm_cases() -> Iterator[Case]:
    few, many = _gated((3, 1), 136, 264), _gated((2, 132), 264, 72)
    yield Case("basic", "decode", few, Check.VALUES | Check.CONFIGS, HALVES)
    yield Case("basic", "prompt", many, Check.VALUES | Check.REPEATABILITY)
    for activation in ("gelu_tanh", "relu"):
        yield Case("basic", activation, _gated((264,), 264, 72, activation=activation))
    yield Case("ragged", "odd_widths", _gated((259,), 111, 77))
    step = _gated((7,), 111, 2120)
    yield Case("ragged", "decode_odd_widths", step, Check.VALUES | Check.CONFIGS, hardware=True)
    yield Case("views", "decode_amid_poison", viewed(few, amid_poison, "a", "gate", "up"))
    yield Case("ragged", "few_tiles_and_long_k", _gated((3,), 16, 4104))
    yield Case("extreme", "saturated", viewed(many, lambda gate: gate * 300, "gate"))
    for view in (amid_poison, misaligned, column_major):
        yield Case("views", view.__name__, viewed(many, view, "a", "up"))
    yield Case("empty", "no_rows", _gated((0,), 16, 32))
    yield Case("basic", "sizes", many, Check.TRACING, then=[_gated((3, 99), 264, 72)])
    yield Case("basic", "replay", few, Check.STREAMS, then=[few] * 2)
    for m in (1, 33, 384, 1100):
        llama = _gated((m,), 14336, 4096)
        yield Case("basic", f"llama_{m}_rows", llama, Check.VALUES | Check.CONFIGS, hardware=True)


def gated_mlp_cases() -> Iterator[Case]:
    alone, kept = _gated((2, 132), 264, 72, down=True), ("gates", "ups")
    added = with_residual(alone, 2, 132, 72)
    yield Case("basic", "alone", alone, _TRAINING | Check.REPEATABILITY, unused=kept)
    yield Case("basic", "residual", added, _TRAINING, unused=kept)
    yield Case("basic", "every_output_used", added, Check.GRADIENTS)
    yield Case("basic", "only_the_gates_used", added, Check.GRADIENTS, unused=("out", "ups"))
    wide = with_residual(alone, 2, 132, 72, dtype=torch.float32)
    yield Case("basic", "residual_in_float32", wide, _TRAINING, unused=kept)
    odd = _gated((259,), 111, 77, down=True, activation="gelu_tanh")
    yield Case("ragged", "odd_widths", odd, _TRAINING, unused=kept)
    yield Case("empty", "no_rows", _gated((0,), 16, 32, down=True), _TRAINING, unused=kept)
    later = [with_residual(_gated((3, 99), 264, 72, down=True), 3, 99, 72)]
    yield Case("basic", "sizes", added, Check.TRACING, then=later, unused=kept)
