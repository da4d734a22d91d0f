"""Cases for `low_rank_gemm`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from tileops_core.cases import (
    Arguments,
    Case,
    Check,
    Inputs,
    Known,
    amid_poison,
    column_major,
    misaligned,
    viewed,
)
from tileops_core.specs.matmul.gemm_cases import with_residual

_TRAINING = Check.VALUES | Check.GRADIENTS


def _layer(
    rows: Sequence[int], n: int, k: int, rank: int, *extras: str, scale: float = 1.5
) -> Arguments:
    """The adapter is in float32, as PEFT makes it, unless it is `narrow`."""

    def arguments(make: Inputs) -> dict[str, Any]:
        dtype = make.dtype if "narrow" in extras else torch.promote_types(make.dtype, torch.float32)
        a = make.randn(*rows, k)
        return {
            "a": a,
            "b": make.randn(n, k) * k**-0.5,
            "down": make.randn(rank, k, dtype=dtype) * k**-0.5,
            "up": make.randn(n, rank, dtype=dtype) * rank**-0.5,
            "bias": make.randn(n) if "bias" in extras else None,
            "dropped": a * (make.randn(*a.shape) > -1) if "dropped" in extras else None,
            "scale": scale,
        }

    return arguments


def low_rank_gemm_cases() -> Iterator[Case]:
    usual = _layer((2, 132), 264, 72, 16)
    yield Case("basic", "low_used_too", usual, Check.GRADIENTS)
    yield from (replace(case, unused=("low",)) for case in _cases(usual))


def _cases(usual: Arguments) -> Iterator[Case]:
    yield Case("basic", "rank_16", usual, _TRAINING | Check.REPEATABILITY)
    yield Case("basic", "dropout", _layer((264,), 264, 72, 16, "dropped"), _TRAINING)
    everything = with_residual(_layer((264,), 264, 72, 16, "bias", "narrow"), 264, 264)
    yield Case("basic", "bias_and_residual", everything, _TRAINING)
    yield Case("basic", "decode", _layer((3, 1), 72, 4104, 16))
    for rank in (1, 4, 72):
        yield Case("ragged", f"rank_{rank}", _layer((259,), 111, 77, rank), _TRAINING)
    untrained = viewed(usual, torch.zeros_like, "up")
    base = [Known("out", lambda given: given["a"].double() @ given["b"].double().T)]
    yield Case("basic", "untrained", untrained, _TRAINING, known=base)
    for view in (amid_poison, misaligned, column_major):
        yield Case("views", view.__name__, viewed(usual, view, "a", "down", "up"))
    yield Case("empty", "no_rows", _layer((0,), 16, 32, 8), _TRAINING)
    yield Case("basic", "sizes", usual, Check.TRACING, then=[_layer((3, 99), 264, 72, 16)])
    yield Case("basic", "replay", usual, Check.STREAMS, then=[usual] * 2)
    for n, k in ((8192, 2048), (512, 2048)):
        yield Case("basic", f"4099x{n}x{k}", _layer((4099,), n, k, 16), _TRAINING, hardware=True)


def low_rank_gemm_backward_cases() -> Iterator[Case]:
    def after(forward: Arguments, **options: bool) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            given = forward(make)
            *rows, _ = given["a"].shape
            grad, low = (make.randn(*rows, size) for size in given["up"].shape)
            weights = {name: given[name] for name in ("b", "down", "up", "scale")}
            return {"grad": grad, "source": given["a"], "low": low, **weights, **options}

        return arguments

    layer = _layer((2, 132), 264, 72, 16)
    usual = after(layer)
    yield Case("basic", "rank_16", usual, Check.VALUES | Check.REPEATABILITY)
    yield Case("basic", "dropout", after(layer, dropout=True))
    yield Case("basic", "adapter_alone", after(layer, inputs=False))
    for view in (amid_poison, column_major):
        yield Case("views", view.__name__, viewed(usual, view, "grad", "source", "b", "up"))
    yield Case("basic", "sizes", usual, Check.TRACING, then=[after(_layer((3, 99), 264, 72, 16))])
    yield Case("basic", "replay", usual, Check.STREAMS, then=[usual] * 2)
