"""Cases and workloads for `merge_attention` and its backward. Each new width costs a compile."""

from collections.abc import Iterator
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
    compiled_peer,
    every_other,
    heads_first,
    misaligned,
    viewed,
)

_TRAINING = Check.VALUES | Check.GRADIENTS
_OUTS, _LSES = ("out_a", "out_b"), ("lse_a", "lse_b")


def partials(*shape: int) -> Arguments:
    lse_shape = (*shape[:-3], shape[-2], shape[-3])
    return lambda make: {
        **{name: make.randn(*shape) for name in _OUTS},
        **{name: make.randn(*lse_shape, dtype=torch.float32) * 3 for name in _LSES},
    }


def _some_empty(make: Inputs) -> dict[str, Any]:
    """Side a has no keys for tokens 0 to 3, and side b for 2 to 5."""
    given = partials(9, 3, 128)(make)
    for side, tokens in (("a", slice(4)), ("b", slice(2, 6))):
        given[f"out_{side}"][tokens], given[f"lse_{side}"][:, tokens] = torch.nan, -torch.inf
    return given


def _huge(make: Inputs) -> dict[str, Any]:
    out = make.randn(2**14 + 2, 128, 8, 128)  # Shifted by one sequence, it serves as both sides.
    lse = make.randn(len(out), 8, 128, dtype=torch.float32)
    return {"out_a": out[1:], "lse_a": lse[1:], "out_b": out[:-1], "lse_b": lse[:-1]}


def merge_attention_cases() -> Iterator[Case]:
    small = partials(2, 7, 3, 128)
    yield Case("basic", "dense", small, _TRAINING | Check.REPEATABILITY | Check.CONFIGS)
    yield Case("basic", "float16", small, dtypes=HALVES[1:])
    yield Case("basic", "packed", partials(37, 5, 128), _TRAINING)
    yield Case("basic", "lse_unused", small, Check.GRADIENTS, unused=("lse",))
    yield Case("ragged", "one_row", partials(1, 1, 1, 128), _TRAINING)
    yield Case("ragged", "d72", partials(3, 11, 2, 72), _TRAINING, (torch.float32,))
    yield Case("ragged", "d13", partials(3, 11, 2, 13))
    yield Case("ragged", "70001_tokens", partials(70001, 3, 128), _TRAINING, hardware=True)
    yield Case("extreme", "far_apart", viewed(small, lambda lse: lse * 100, *_LSES), _TRAINING)
    yield Case("extreme", "far_from_0", viewed(small, lambda lse: lse - 3000, *_LSES), _TRAINING)
    known = [
        Known("out", lambda given: given["out_b"][:2], slice(2)),
        Known("out", 0.0, slice(2, 4)),
        Known("lse", -torch.inf, (..., slice(2, 4))),
        Known("lse", lambda given: given["lse_a"][:, 4:6], (..., slice(4, 6))),
    ]
    yield Case("no_keys", "on_either_side", _some_empty, _TRAINING, known=known)
    yield Case("empty", "no_queries", partials(2, 0, 3, 128), _TRAINING)
    for view in (heads_first, amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, *_OUTS, *_LSES), _TRAINING)
    yield Case("views", "a_unlike_b", viewed(small, heads_first, "out_a", "lse_b"), _TRAINING)
    yield Case("huge", "rows", _huge, batched=(*_OUTS, *_LSES))
    yield Case("basic", "sizes", small, Check.TRACING, then=[partials(4, 9, 5, 128)])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small])
    sweep = [partials(1 + size % 3, size, 1 + size % 5, 128) for size in (1, 2, 17, 64, 129)]
    yield Case("basic", "sweep", small, Check.COMPILE_STORM, then=sweep)


def merge_attention_backward_cases() -> Iterator[Case]:
    """What the forward's gradient checks leave out."""

    def with_grads(forward: Arguments) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            given = forward(make)
            grad_lse = make.randn(*given["lse_a"].shape, dtype=torch.float32)
            return {"grad": make.randn(*given["out_a"].shape), "grad_lse": grad_lse, **given}

        return arguments

    def poisoned(make: Inputs) -> dict[str, Any]:
        given = with_grads(_some_empty)(make)
        given["grad"][2:4] = given["grad_lse"][:, 2:4] = torch.nan
        return given

    zeros = [Known("dout_a", 0.0, slice(4)), Known("dlse_b", 0.0, (..., slice(2, 6)))]
    yield Case("poison", "grad_of_rows_with_no_keys", poisoned, known=zeros)
    small, other = (with_grads(partials(*shape, 128)) for shape in ((2, 7, 3), (4, 9, 5)))
    for view in (heads_first, amid_poison, misaligned):
        yield Case("views", view.__name__, viewed(small, view, "grad", "grad_lse"))
    yield Case("basic", "sizes", small, Check.TRACING | Check.COMPILE_STORM, then=[other])
    yield Case("basic", "replay", small, Check.STREAMS | Check.CONFIGS, then=[small])


def merge_attention_workloads() -> Iterator[Workload]:
    peers = {"torch.compile": compiled_peer(_torch_merge)}
    yield Workload("4x4096 32 D128", partials(4, 4096, 32, 128), peers)
    yield Workload("host", partials(4, 1, 32, 128), {"PyTorch": _torch_merge}, host=True)


def _torch_merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, ...]:
    share = torch.sigmoid(lse_a - lse_b).mT[..., None]
    return (share * out_a + (1 - share) * out_b).to(out_a.dtype), torch.logaddexp(lse_a, lse_b)
