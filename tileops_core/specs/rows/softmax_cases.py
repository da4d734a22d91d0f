"""Cases and workloads for `softmax` and its backward."""

from collections.abc import Callable, Iterator
from dataclasses import replace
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


def sizes(*shape: int, dim: int = -1, spread: float = 2.0) -> Arguments:
    return lambda make: {"x": make.randn(*shape) * spread, "dim": dim}


def _masked(x: Tensor) -> Tensor:
    """Only the last three columns count, so whole chunks of a wide row are -inf."""
    x[..., :-3] = -torch.inf
    return x


def _spoilt(x: Tensor) -> Tensor:
    x[0], x[2, 1], x[4, -1] = -torch.inf, torch.inf, torch.nan
    return x


def softmax_cases() -> Iterator[Case]:
    return (replace(case, constant_sum=True) for case in _cases())


def _cases() -> Iterator[Case]:
    small, wide = sizes(3, 11, 128), sizes(9, 70001)
    yield Case("basic", "3x11x128", small, _TRAINING | Check.REPEATABILITY, HALVES)
    yield Case("basic", "vector", sizes(128), _TRAINING)
    yield Case("basic", "scalar", sizes(), _TRAINING, known=[Known("out", 1.0)])
    for shape, dim in (((128, 5), 0), ((3, 128, 7), 1), ((128, 2, 3), -3), ((4, 128), 1)):
        yield Case("basic", f"dim_{dim}_of_{len(shape)}", sizes(*shape, dim=dim), _TRAINING)
    yield Case("basic", "uniform", sizes(9, 128, spread=0), known=[Known("out", 1 / 128)])

    yield Case("ragged", "37x111", sizes(37, 111), _TRAINING, (torch.bfloat16, torch.float32))
    yield Case("ragged", "301x128", sizes(301, 128), _TRAINING)
    yield Case("ragged", "9x70001", wide, _TRAINING)
    yield Case("ragged", "5x4096", sizes(5, 4096), _TRAINING | Check.CONFIGS)
    for rows, width in ((4099, 4096), (70001, 64), (133, 131072), (7, 262144)):
        checks = _TRAINING | Check.REPEATABILITY
        yield Case("ragged", f"{rows}x{width}", sizes(rows, width), checks, hardware=True)

    yield Case("extreme", "large", sizes(9, 128, spread=3000), dtypes=HALVES)
    yield Case("extreme", "far_below_0", viewed(sizes(9, 111), lambda x: x - 500, "x"), _TRAINING)
    for name, base in (("narrow", sizes(5, 111)), ("wide", wide)):
        known = [Known("out", 0.0, (..., slice(-3)))]
        yield Case("extreme", f"masked_{name}", viewed(base, _masked, "x"), _TRAINING, known=known)
        yield Case("extreme", f"nan_rows_{name}", viewed(base, _spoilt, "x"), gives_nan=True)

    yield Case("empty", "no_rows", sizes(0, 128), _TRAINING)
    yield Case("empty", "no_columns", sizes(3, 0), _TRAINING)
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, "x"), _TRAINING)
    yield Case("views", "transposed", viewed(small, lambda x: x.transpose(0, 1), "x"), _TRAINING)
    yield Case("views", "stride_0", viewed(small, lambda x: x[:1].expand_as(x), "x"), _TRAINING)
    yield Case("poison", "around_3x5x111", viewed(sizes(3, 5, 111), amid_poison, "x"), _TRAINING)
    yield Case("huge", "rows", lambda make: {"x": make.randn(2**19 + 9, 4096)}, batched=("x",))

    lengths = [sizes(2, length, 128) for length in (128, 196, 257)]
    yield Case("basic", "sizes", lengths[0], Check.TRACING, then=lengths[1:])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small] * 2)
    sweep = [sizes(1 + rows % 9, rows, 128) for rows in (2, 3, 17, 64, 135)]
    yield Case("basic", "sweep", sizes(1, 128), Check.COMPILE_STORM, then=sweep)
    # Over attention scores, the width is a length.
    sweep = [sizes(3, width) for width in range(66, 129, 3)]
    yield Case("basic", "width_sweep", sizes(3, 65), Check.COMPILE_STORM, then=sweep)


def softmax_backward_cases(function: Callable[..., Tensor] = Tensor.softmax) -> Iterator[Case]:
    def after(forward: Arguments) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            x, dim = forward(make).values()
            return {"grad": make.randn(*x.shape), "out": function(x, dim), "dim": dim}

        return arguments

    yield from backward_only(softmax_cases(), after)
    yield Case("basic", "dim_1_of_3", after(sizes(3, 128, 7, dim=1)))
    yield Case("empty", "no_rows", after(sizes(0, 128)))
    yield Case(
        "views", "stride_0", viewed(after(sizes(9, 128)), lambda x: x[0].expand_as(x), "grad")
    )
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(after(sizes(9, 128)), view, "grad", "out"))

    def huge(make: Inputs) -> dict[str, Any]:
        x = make.randn(2**19 + 9, 4096).abs_().div_(4096)  # Shifted by a row, it is the gradient.
        return {"grad": x[1:], "out": x[:-1]}

    yield Case("huge", "rows", huge, batched=("grad", "out"))


def softmax_workloads() -> Iterator[Workload]:
    eager = {"PyTorch": _torch_softmax}
    peers = {**eager, "torch.compile": compiled_peer(_torch_softmax)}
    yield Workload("16384x4096", sizes(16384, 4096), peers, 0.88, "copy")
    yield Workload("1024x131072", sizes(1024, 131072), peers, 0.78, "copy")
    yield Workload("backward 16384x4096", sizes(16384, 4096), peers, 0.95, backward=True)
    yield Workload("host", sizes(16, 4096), eager, floor=0.9, host=True)


def _torch_softmax(x: Tensor, dim: int) -> Tensor:
    return x.softmax(dim)
