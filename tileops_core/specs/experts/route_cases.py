"""Cases and workloads for `moe_route` and its backward."""

from collections.abc import Callable, Iterator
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
    compiled_peer,
    every_other,
    misaligned,
    viewed,
)

_TRAINING = Check.VALUES | Check.GRADIENTS
_FOR_BACKWARD = ("logits", "scoring", "scale")
DEEPSEEK: dict[str, Any] = {
    "scoring": "sigmoid",
    "scale": 2.5,
    "groups": 8,
    "top_groups": 4,
    "biased": True,
}


def routing(tokens: int, experts: int, k: int, biased: bool = False, **options: Any) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        bias = {"bias": make.randn(experts, dtype=torch.float32) * 0.1} if biased else {}
        return {"logits": make.randn(tokens, experts), "k": k, **bias, **options}

    return arguments


def _case(kind: Any, name: str, arguments: Arguments, **options: Any) -> Case:
    """Renormalised weights have a constant sum."""
    return Case(kind, name, arguments, _TRAINING, constant_sum=True, **options)


def _first(arguments: dict[str, Any]) -> Tensor:
    return torch.arange(arguments["k"])


def _huge(make: Inputs) -> dict[str, Any]:
    return {"logits": make.randn(2**24 + 9, 128), "k": 2}


def moe_route_cases() -> Iterator[Case]:
    small, deepseek = routing(37, 128, 8), routing(19, 256, 8, **DEEPSEEK)
    yield _case("basic", "8_of_128", small, dtypes=(*HALVES, torch.float32))
    yield _case("basic", "deepseek", deepseek)
    yield _case("basic", "2_of_8", routing(70, 8, 2))
    yield Case("basic", "raw", routing(37, 128, 8, renormalize=False, scale=0.3), _TRAINING)
    raw = routing(19, 256, 8, **DEEPSEEK, renormalize=False)
    yield Case("basic", "raw_deepseek", raw, _TRAINING)
    yield Case("basic", "repeated", deepseek, Check.CONFIGS | Check.REPEATABILITY)
    yield Case("basic", "alone", small, Check.BATCH_INVARIANCE, batched=("logits",))
    yield _case("ragged", "5_of_111", routing(33, 111, 5))
    yield _case("ragged", "all_of_7", routing(5, 7, 7))
    yield Case("ragged", "1_of_1", routing(3, 1, 1), known=[Known("weights", 1.0)])
    for experts, k, groups, top in ((161, 11, 7, 3), (256, 6, 128, 3)):
        options = {**DEEPSEEK, "groups": groups, "top_groups": top}
        yield _case("ragged", f"{top}_of_{groups}_groups", routing(9, experts, k, **options))
    yield _case("ragged", "unbiased_groups", routing(21, 24, 4, groups=3, top_groups=2))
    yield _case("ragged", "7857_tokens", routing(7857, 128, 8), hardware=True)

    def changed(arguments: Arguments, change: Callable[[Tensor], Tensor]) -> Arguments:
        return viewed(arguments, change, "logits")

    even = [Known("ids", _first), Known("weights", 1 / 8)]
    yield _case("extreme", "all_equal", changed(small, torch.zeros_like), known=even)
    tied = viewed(deepseek, torch.zeros_like, "logits", "bias")
    yield _case("extreme", "equal_groups", tied, known=even[:1])
    yield _case("extreme", "many_ties", changed(small, torch.round))
    yield Case("extreme", "saturated", changed(small, lambda x: x * 300))
    masked = changed(small, lambda x: x.where(x >= x.topk(3).values[:, -1:], -torch.inf))
    yield _case("extreme", "3_finite", masked)
    yield _case("extreme", "negative_bias", viewed(deepseek, lambda b: b - 2, "bias"))
    vanishing = changed(deepseek, lambda x: torch.full_like(x, -1000))
    yield Case("extreme", "scores_of_0", vanishing, known=[Known("weights", 0.0)])
    for name, call in (("softmax", small), ("deepseek", deepseek)):
        spoilt = changed(call, lambda x: x.where(x < 2.5, torch.nan))
        yield Case("extreme", f"nan_in_{name}", spoilt, gives_nan=True)

    yield _case("empty", "no_tokens", routing(0, 256, 8, **DEEPSEEK))
    for view in (amid_poison, misaligned, every_other):
        yield _case("views", view.__name__, viewed(deepseek, view, "logits", "bias"))
    yield _case("views", "transposed", changed(small, lambda x: x.T.contiguous().T))
    yield _case("poison", "around_33x111", changed(routing(33, 111, 5), amid_poison))
    yield Case("huge", "tokens", _huge, batched=("logits",))

    lengths = [routing(tokens, 256, 8, **DEEPSEEK) for tokens in (12, 19, 25)]
    yield Case("basic", "sizes", lengths[0], Check.TRACING, then=lengths[1:])
    yield Case("basic", "replay", deepseek, Check.STREAMS, then=[deepseek] * 2)
    sweep = [routing(n, 128, 2 + n % 7, scale=n / 7) for n in (2, 3, 17, 64, 135, 300)]
    yield Case("basic", "sweep", routing(1, 128, 8), Check.COMPILE_STORM, then=sweep)


def moe_route_backward_cases() -> Iterator[Case]:
    def after(forward: Arguments) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            given = forward(make)
            ids = given["logits"].topk(given["k"]).indices.int()
            kept = {n: x for n, x in given.items() if n in _FOR_BACKWARD}
            return {**kept, "ids": ids, "grad": make.randn(*ids.shape, dtype=torch.float32)}

        return arguments

    yield from backward_only(moe_route_cases(), after)
    yield Case("empty", "no_tokens", after(routing(0, 128, 8)))
    small = after(routing(37, 128, 8))
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, "grad", "ids"))
    yield Case("huge", "tokens", after(_huge), batched=("logits", "grad", "ids"))


def moe_route_workloads() -> Iterator[Workload]:
    peers = {"PyTorch": _top_softmax, "torch.compile": compiled_peer(_top_softmax)}
    for tokens in (4096, 32):
        name = f"8 of 128, {tokens} tokens"
        yield Workload(name, routing(tokens, 128, 8), peers, compared=_weights)
    yield Workload("DeepSeek-V3, 32 tokens", routing(32, 256, 8, **DEEPSEEK), compared=_weights)


def _weights(arguments: dict[str, Any], output: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """Peers may break ties another way. The function gives the ids first, and the spec last."""
    return output[1] if isinstance(output, tuple) else output


def _top_softmax(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    weights, ids = logits.softmax(1, dtype=torch.float32).topk(k)
    return ids, weights / weights.sum(1, keepdim=True)
