"""Cases and workloads for `cross_entropy`."""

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
    Inputs,
    Known,
    Workload,
    compiled_peer,
    viewed,
)
from tileops_core.specs.rows.common_cases import TRAINING, backward_cases, both_passes, row_cases

_HUGE = (2**14 + 9, 131072)


def _sizes(*shape: int, ignoring: bool = True, **options: Any) -> Arguments:
    """Every third row is ignored, from the second on."""

    def arguments(make: Inputs) -> dict[str, Any]:
        dim = min(len(shape) - 1, 1)
        rows = (*shape[:dim], *shape[dim + 1 :])
        target = (make.shuffled(math.prod(rows), torch.int64) * 7919 - 1) % shape[dim]
        if ignoring:
            target[1::3] = options.get("ignore_index", -100)
        return {"logits": make.randn(*shape).mul_(2), "target": target.view(rows), **options}

    return arguments


def _poisoned_where_ignored(forward: Arguments) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        given = forward(make)
        given["logits"][given["target"] == -100] = torch.nan
        return given

    return arguments


def _masked(forward: Arguments) -> Arguments:
    """Only the last three classes are possible, so whole chunks of a wide row are -inf."""

    def arguments(make: Inputs) -> dict[str, Any]:
        given = forward(make)
        given["logits"][:, :-3] = -torch.inf
        given["target"][:] = given["logits"].shape[1] - 2
        return given

    return arguments


def _last_past_the_end(target: Tensor) -> Tensor:
    return torch.cat([target[:-1], target.new_tensor([50257])])


def _spoilt(logits: Tensor) -> Tensor:
    logits[0], logits[2, 1], logits[3, -1] = -torch.inf, torch.inf, torch.nan
    return logits


def cross_entropy_cases() -> Iterator[Case]:
    return (replace(case, unused=("lse",)) for case in _cases())


def _cases() -> Iterator[Case]:
    small = _sizes(9, 128)
    yield from row_cases(_sizes, "logits")
    for reduction in ("sum", "none"):
        yield Case("basic", reduction, _sizes(9, 128, reduction=reduction), TRAINING)
    yield Case("basic", "ignoring_class_0", _sizes(9, 128, ignore_index=0), TRAINING)
    yield Case("basic", "int32_target", viewed(small, Tensor.int, "target"), TRAINING)
    yield Case("basic", "float32_loss", _sizes(9, 128, out_dtype=torch.float32), TRAINING)
    yield Case("basic", "classes_in_the_middle", _sizes(3, 128, 5, reduction="none"), TRAINING)
    uniform = viewed(small, torch.zeros_like, "logits")
    yield Case("basic", "uniform", uniform, known=[Known("out", math.log(128))])
    yield Case("ragged", "4099x128", _sizes(4099, 128), TRAINING)
    yield Case("ragged", "133x128256", _sizes(133, 128256), TRAINING, hardware=True)

    yield Case("extreme", "large", viewed(small, lambda x: x * 300, "logits"), TRAINING, HALVES)
    yield Case(
        "extreme", "far_below_0", viewed(_sizes(9, 111), lambda x: x - 500, "logits"), TRAINING
    )
    for name, width in (("narrow", 111), ("wide", 70001)):
        each = _sizes(5, width, reduction="none")
        yield Case("extreme", f"masked_{name}", _masked(each), TRAINING)
        yield Case("extreme", f"nan_rows_{name}", viewed(each, _spoilt, "logits"), gives_nan=True)
        poisoned = _poisoned_where_ignored(_sizes(5, width))
        yield Case("poison", f"ignored_rows_{name}", poisoned, TRAINING)
    nothing = viewed(small, lambda target: torch.full_like(target, -100), "target")
    yield Case("extreme", "all_ignored", nothing, TRAINING, gives_nan=True)
    for name, index in (("past_the_end", 128), ("negative", -1), ("past_int32", 2**32 + 5)):
        bad = viewed(small, partial(torch.full_like, fill_value=index), "target")
        yield Case("bad_values", name, bad, OUT_OF_RANGE)
    one = viewed(_sizes(5, 50257, reduction="none"), _last_past_the_end, "target")
    yield Case("bad_values", "one_of_many", one, OUT_OF_RANGE)

    yield Case("empty", "mean_of_no_rows", _sizes(0, 128), TRAINING, gives_nan=True)
    yield Case("empty", "no_rows", _sizes(0, 128, reduction="none"), TRAINING)
    shifted = viewed(_sizes(9, 128), lambda t: torch.stack([t, t], 1)[:, 1], "target")
    yield Case("views", "strided_target", shifted, TRAINING)
    tokens = viewed(_sizes(3, 128, 5), lambda x: x.mT.contiguous().mT, "logits")
    yield Case("views", "classes_last_in_memory", tokens, TRAINING)
    yield Case("huge", "rows", _sizes(*_HUGE, reduction="none"), batched=("logits", "target"))


def cross_entropy_backward_cases() -> Iterator[Case]:
    def after(make: Inputs, given: dict[str, Any]) -> dict[str, Any]:
        lse = given["logits"].to(torch.promote_types(make.dtype, torch.float32)).logsumexp(-1)
        return {**given, "grad": make.randn(*lse.shape), "lse": lse}

    def huge(make: Inputs) -> dict[str, Any]:
        given = _sizes(*_HUGE)(make)
        lse = torch.cat([part.float().logsumexp(-1) for part in given["logits"].split(1024)])
        return {**given, "grad": make.randn(_HUGE[0]), "lse": lse}

    yield from backward_cases(row_cases(_sizes, "logits"), after)
    yield Case("huge", "rows", huge, batched=("grad", "logits", "target", "lse"))


def cross_entropy_workloads() -> Iterator[Workload]:
    peers = {"PyTorch": _torch_loss, "torch.compile": compiled_peer(_torch_loss)}
    vocabulary = _sizes(8192, 128256, ignoring=False)
    yield Workload("8192x128256", vocabulary, peers, 1.3)
    yield Workload("backward 8192x128256", vocabulary, peers, backward=True)
    yield from both_passes("16384x4096", _sizes(16384, 4096, ignoring=False), _torch_loss)


def _torch_loss(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits, target)
