"""Cases and workloads for `rms_norm` and its backward. Each new width costs a compile."""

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
    first_repeated,
    misaligned,
    viewed,
)
from tileops_core.specs.rows.rms_norm import inverse_rms

_TRAINING = Check.VALUES | Check.GRADIENTS


def _sizes(
    *shape: int, weight: bool = True, weight_dtype: torch.dtype | None = None, **options: float
) -> Arguments:
    return lambda make: {
        "x": make.randn(*shape),
        "weight": make.randn(shape[-1], dtype=weight_dtype) if weight else None,
        **options,
    }


def _huge(make: Inputs) -> dict[str, Any]:
    return {"x": make.randn(2**24 + 9, 128)}


def rms_norm_cases() -> Iterator[Case]:
    small = _sizes(3, 11, 128)
    yield Case("basic", "3x11x128", small, _TRAINING, HALVES)
    yield Case("basic", "vector", _sizes(128), _TRAINING)
    yield Case("basic", "no_weight", _sizes(9, 128, weight=False), _TRAINING)
    yield Case("basic", "offset", _sizes(9, 128, weight_offset=1.0), _TRAINING)
    yield Case(
        "basic", "offset_no_weight", _sizes(9, 128, weight=False, weight_offset=1.0), _TRAINING
    )
    yield Case("basic", "float32_weight", _sizes(9, 128, weight_dtype=torch.float32), _TRAINING)
    yield Case("basic", "large_eps", _sizes(9, 128, eps=0.7), _TRAINING)
    yield Case("basic", "no_eps", _sizes(9, 128, eps=0.0), _TRAINING)

    yield Case("ragged", "37x111", _sizes(37, 111), _TRAINING, (torch.bfloat16, torch.float32))
    for shape in ((1, 111), (301, 128), (2, 70001)):
        yield Case("ragged", "x".join(map(str, shape)), _sizes(*shape), _TRAINING)
    yield Case("ragged", "5x7168", _sizes(5, 7168), _TRAINING | Check.CONFIGS)
    for shape in ((4099, 7168), (70001, 128), (7857, 111)):
        checks = _TRAINING | Check.REPEATABILITY
        yield Case("ragged", "x".join(map(str, shape)), _sizes(*shape), checks, hardware=True)

    # float16 cannot hold these squares.
    yield Case("extreme", "large", viewed(small, lambda x: x * 4000, "x"), _TRAINING, HALVES)
    yield Case("extreme", "tiny", viewed(small, lambda x: x * 1e-4, "x"), _TRAINING, HALVES)
    zeros = viewed(small, torch.zeros_like, "x")
    yield Case("extreme", "zeros", zeros, _TRAINING, known=[Known("out", 0.0)])
    signs = viewed(
        _sizes(9, 128, weight=False, eps=0.0), lambda x: torch.full_like(x, 3).copysign(x), "x"
    )
    known = [Known("out", lambda arguments: arguments["x"].sign())]
    yield Case("basic", "equal_magnitudes", signs, known=known)

    yield Case("empty", "no_rows", _sizes(0, 128), _TRAINING)
    yield Case("empty", "no_columns", _sizes(3, 0), _TRAINING)

    for view in (amid_poison, misaligned, every_other, first_repeated):
        arguments = viewed(_sizes(9, 128), view, "x", "weight")
        yield Case("views", view.__name__, arguments, _TRAINING)
    yield Case("views", "transposed", viewed(small, lambda x: x.transpose(0, 1), "x"), _TRAINING)
    yield Case(
        "poison", "around_3x5x111", viewed(_sizes(3, 5, 111), amid_poison, "x", "weight"), _TRAINING
    )
    yield Case("huge", "rows", _huge, batched=("x",))

    yield Case("basic", "301_rows", _sizes(301, 128), Check.REPEATABILITY)
    lengths = [_sizes(2, length, 128) for length in (128, 196, 257)]
    yield Case("basic", "sizes", lengths[0], Check.TRACING, then=lengths[1:])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small] * 2)
    sweep = [
        _sizes(1 + rows % 9, rows, 128, eps=1e-6 * rows) for rows in (2, 3, 4, 17, 63, 64, 135)
    ]
    yield Case("basic", "sweep", _sizes(1, 128), Check.COMPILE_STORM, then=sweep)
    sweep = [_sizes(rows, 128, eps=1e-6 * rows) for rows in range(2, 301)]
    yield Case(
        "basic", "full_sweep", _sizes(1, 128), Check.COMPILE_STORM, then=sweep, hardware=True
    )


def rms_norm_backward_cases() -> Iterator[Case]:
    """What the forward's gradient checks leave out."""

    def with_grad(forward: Arguments) -> Arguments:
        def arguments(make: Inputs) -> dict[str, Any]:
            given = forward(make)
            return {"grad": make.randn(*given["x"].shape), **given}

        return arguments

    yield from backward_only(rms_norm_cases(), with_grad)
    for view in (amid_poison, misaligned, every_other):
        yield Case(
            "views", f"{view.__name__}_grad", viewed(with_grad(_sizes(9, 128)), view, "grad")
        )
    yield Case("empty", "no_rows", with_grad(_sizes(0, 128)), known=[Known("dweight", 0.0)])

    def huge(make: Inputs) -> dict[str, Any]:
        x = _huge(make)["x"]  # Shifted by a row, it serves as the gradient too.
        return {"grad": x[1:], "x": x[:-1]}

    yield Case("huge", "rows", huge, batched=("grad", "x"))


def rms_norm_workloads() -> Iterator[Workload]:
    def rows(count: int, width: int) -> Arguments:
        return lambda make: {"x": make.randn(count, width), "weight": make.randn(width)}

    peers = {"PyTorch": _torch_rms_norm, "torch.compile": compiled_peer(plain_rms_norm)}
    yield Workload("16384x7168", rows(16384, 7168), peers, floor=0.97)
    yield Workload("16384x4096", rows(16384, 4096), peers, floor=0.95)
    yield Workload("backward 16384x4096", rows(16384, 4096), peers, floor=0.95, backward=True)
    yield Workload("262144x128", rows(262144, 128), peers)
    yield Workload("host", rows(16, 4096), {"PyTorch": _torch_rms_norm}, floor=0.9, host=True)


def _torch_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return (x * inverse_rms(x, 1e-6) * weight).to(x.dtype)
