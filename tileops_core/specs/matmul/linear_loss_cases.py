"""Cases and workloads for `linear_cross_entropy`."""

import math
from collections.abc import Iterator
from dataclasses import replace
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
    Inputs,
    Known,
    Workload,
    amid_poison,
    column_major,
    compiled_peer,
    misaligned,
    viewed,
)

_TRAINING = Check.VALUES | Check.GRADIENTS
_PULLS = ("hidden_pull", "weight_pull", "bias_pull")
_AHEAD: dict[str, Any] = {"pulls_hidden": True, "pulls_weight": True}


def _sizes(rows: int, classes: int, width: int, bias: bool = False, **options: Any) -> Arguments:
    """Every third row is ignored, from the second on."""

    def arguments(make: Inputs) -> dict[str, Any]:
        target = (make.shuffled(rows, torch.int64) * 7919 - 1) % classes
        target[1::3] = options.get("ignore_index", -100)
        given = {"hidden": make.randn(rows, width), "target": target}
        given["weight"] = make.randn(classes, width) * (2 * width**-0.5)
        return given | ({"bias": make.randn(classes)} if bias else {}) | options

    return arguments


def _granite(make: Inputs) -> dict[str, Any]:
    """Raw logits of 8 and 0, which its configuration divides by 8."""
    weight = make.lengths([8, 0], make.dtype)[:, None]
    hidden = make.lengths([1], make.dtype)[:, None]
    return {"hidden": hidden, "weight": weight, "target": make.lengths([0]), "logit_scale": 1 / 8}


def linear_cross_entropy_cases() -> Iterator[Case]:
    return (replace(case, unused=_PULLS) for case in _cases())


def _cases() -> Iterator[Case]:
    usual = _sizes(264, 264, 72, **_AHEAD)
    yield Case("basic", "mean", usual, _TRAINING | Check.CONFIGS | Check.REPEATABILITY, HALVES)
    yield Case("basic", "nothing_ahead", _sizes(264, 264, 72), _TRAINING)
    yield Case("basic", "hidden_ahead", _sizes(264, 264, 72, pulls_hidden=True), _TRAINING)
    yield Case("basic", "sum", _sizes(264, 264, 72, reduction="sum", **_AHEAD), _TRAINING)
    yield Case("basic", "none", _sizes(264, 264, 72, reduction="none"), _TRAINING)
    everything = _sizes(264, 264, 72, True, logit_scale=1.5, softcap=3.0, ignore_index=0, **_AHEAD)
    yield Case("basic", "bias_scale_and_cap", everything, _TRAINING | Check.CONFIGS)
    yield Case("basic", "int32_target", viewed(usual, Tensor.int, "target"))
    yield Case(
        "basic", "scaled_by_an_eighth", _granite, known=[Known("out", math.log1p(1 / math.e))]
    )
    uniform = viewed(usual, torch.zeros_like, "hidden")
    yield Case("basic", "uniform", uniform, known=[Known("out", math.log(264))])
    odd = _sizes(259, 111, 77, True, **_AHEAD)
    yield Case("ragged", "259x111x77", odd, _TRAINING | Check.CONFIGS)
    yield Case("ragged", "3x33001x16", _sizes(3, 33001, 16, **_AHEAD), _TRAINING)
    yield Case("extreme", "large", viewed(usual, lambda x: x * 40, "hidden"), _TRAINING)
    nothing = viewed(usual, lambda target: torch.full_like(target, -100), "target")
    yield Case("extreme", "all_ignored", nothing, _TRAINING, gives_nan=True)
    for view in (amid_poison, misaligned, column_major):
        yield Case("views", view.__name__, viewed(usual, view, "hidden", "weight"))
    yield Case("empty", "no_rows", _sizes(0, 16, 8, reduction="sum", **_AHEAD), _TRAINING)
    for name, index in (("past_the_end", 264), ("negative", -1)):
        bad = viewed(usual, partial(torch.full_like, fill_value=index), "target")
        yield Case("bad_values", name, bad, OUT_OF_RANGE)
    yield Case("basic", "sizes", usual, Check.TRACING, then=[_sizes(300, 264, 72, **_AHEAD)])
    yield Case("basic", "replay", usual, Check.STREAMS, then=[usual] * 2)
    sweep = [_sizes(rows, 264, 72, logit_scale=rows / 100) for rows in range(65, 301, 47)]
    yield Case("basic", "sweep", sweep[0], Check.COMPILE_STORM, then=sweep[1:])
    # The first has over 1 GiB of logits, and the second GPT-2's odd number of classes.
    for rows, classes in ((4500, 128256), (1000, 50257)):
        large = _sizes(rows, classes, 128, **_AHEAD)
        yield Case("ragged", f"{rows}x{classes}x128", large, hardware=True)


def linear_cross_entropy_backward_cases() -> Iterator[Case]:
    def sizes(*shape: int) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            wide = torch.promote_types(make.dtype, torch.float32)
            given = {"grad": make.randn(dtype=wide), "pull": make.randn(*shape, dtype=wide)}
            return given | {"count": make.lengths([7])[0], "logit_scale": 0.5, "dtype": make.dtype}

        return arguments

    yield Case("basic", "matrix", sizes(264, 72), Check.VALUES | Check.CONFIGS, HALVES)
    yield Case("ragged", "vector", sizes(111))
    yield Case("basic", "sizes", sizes(264, 72), Check.TRACING, then=[sizes(300, 80)])
    yield Case("huge", "rows", sizes(2**19 + 9, 4096), batched=("pull",))


def linear_cross_entropy_workloads() -> Iterator[Workload]:
    peers = {"PyTorch": _torch_loss, "torch.compile": compiled_peer(_torch_loss)}
    yield Workload("4096x128256x2048", _sizes(4096, 128256, 2048), peers)


def _torch_loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target)
