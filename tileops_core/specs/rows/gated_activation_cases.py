"""Cases and workloads for `gated_activation`."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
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
from tileops_core.specs.rows.activation_backward import ACTIVATIONS
from tileops_core.specs.rows.common_cases import both_passes

_TRAINING = Check.VALUES | Check.GRADIENTS


def _sizes(*shape: int, spread: float = 2.0, **options: str) -> Arguments:
    return lambda make: {"gate": make.randn(*shape) * spread, "up": make.randn(*shape), **options}


def _halves(*shape: int) -> Arguments:
    return lambda make: dict(zip(("gate", "up"), make.randn(*shape).chunk(2, -1), strict=True))


def _huge(make: Inputs) -> dict[str, Any]:
    x = make.randn(2**19 + 9, 4096)
    return {"gate": x[1:], "up": x[:-1]}


def gated_activation_cases() -> Iterator[Case]:
    small = _sizes(3, 11, 128)
    yield Case("basic", "3x11x128", small, _TRAINING, (*HALVES, torch.float32))
    yield Case("basic", "5x4096", _sizes(5, 4096), Check.CONFIGS | Check.REPEATABILITY)
    for kind in ACTIVATIONS:
        yield Case("basic", kind, _sizes(9, 128, activation=kind), _TRAINING)
        saturated = _sizes(9, 128, spread=300, activation=kind)
        yield Case("extreme", f"{kind}_saturated", saturated, _TRAINING)
    closed = _sizes(4, 128, spread=0, activation="relu")
    yield Case("basic", "relu_at_0", closed, _TRAINING, known=[Known("out", 0.0)])
    for shape in ((37, 111), (301, 24), (2, 70001), (1,), ()):
        yield Case("ragged", "x".join(map(str, shape)) or "scalar", _sizes(*shape), _TRAINING)
    for shape in ((4099, 14336), (7857, 1001)):
        yield Case("ragged", "x".join(map(str, shape)), _sizes(*shape), _TRAINING, hardware=True)

    yield Case("empty", "no_rows", _sizes(0, 128), _TRAINING)
    yield Case("empty", "no_columns", _sizes(3, 0), _TRAINING)
    for width in (192, 222):
        yield Case("views", f"halves_of_5x{width}", _halves(5, width), _TRAINING)
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, "gate", "up"), _TRAINING)
    yield Case(
        "views", "transposed_up", viewed(small, lambda x: x.mT.contiguous().mT, "up"), _TRAINING
    )
    yield Case("views", "stride_0", viewed(small, lambda x: x[:1].expand_as(x), "up"), _TRAINING)
    boxed = viewed(_sizes(5, 111), amid_poison, "gate", "up")
    yield Case("poison", "around_5x111", boxed, _TRAINING)
    yield Case("huge", "rows", _huge, batched=("gate", "up"))

    lengths = [_halves(2, length, 192) for length in (128, 196, 257)]
    yield Case("basic", "sizes", lengths[0], Check.TRACING, then=lengths[1:])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small] * 2)
    sweep = [_halves(1 + rows % 9, rows, 256) for rows in (2, 3, 17, 64, 135)]
    yield Case("basic", "sweep", _sizes(1, 128), Check.COMPILE_STORM, then=sweep)


def _after(forward: Arguments) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        given = forward(make)
        return {**given, "grad": make.randn(*given["up"].shape)}

    return arguments


def gated_activation_backward_cases() -> Iterator[Case]:
    yield from backward_only(gated_activation_cases(), _after)
    yield Case("empty", "no_rows", _after(_sizes(0, 128)))
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", f"{view.__name__}_grad", viewed(_after(_halves(5, 192)), view, "grad"))

    def huge(make: Inputs) -> dict[str, Any]:
        given = _huge(make)
        return {**given, "grad": given["up"]}

    yield Case("huge", "rows", huge, batched=("grad", "gate", "up"))


def gated_activation_rebuild_cases() -> Iterator[Case]:
    """It differs from the backward op only by an output, so a few cases will do."""
    yield Case("basic", "3x11x128", _after(_sizes(3, 11, 128)))
    yield Case("ragged", "37x111", _after(_sizes(37, 111, activation="gelu_tanh")))
    yield Case("empty", "no_rows", _after(_sizes(0, 128)))
    yield Case("views", "misaligned_grad", viewed(_after(_halves(5, 192)), misaligned, "grad"))


def gated_activation_workloads() -> Iterator[Workload]:
    eager = {"PyTorch": _swiglu}
    peers = {**eager, "torch.compile": compiled_peer(_swiglu)}
    yield Workload("8192x14336", _sizes(8192, 14336), peers, 0.97)
    yield Workload("halves of 8192x28672", _halves(8192, 28672), peers)
    yield Workload("backward 8192x14336", _sizes(8192, 14336), eager, backward=True)
    yield from both_passes("16384x4096", _sizes(16384, 4096), _swiglu)
    yield Workload("host", _sizes(16, 4096), eager, host=True)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up
