"""Cases and workloads for `gated_rms_norm`. Each new width, dtype or order costs a compile."""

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
    column_major,
    compiled_peer,
    every_other,
    first_repeated,
    misaligned,
    viewed,
)
from tileops_core.specs.rows.common_cases import TRAINING, backward_cases
from tileops_core.specs.rows.rms_norm import inverse_rms


def _sizes(*shape: int, weight_dtype: torch.dtype | None = None, **options: Any) -> Arguments:
    return lambda make: {
        "x": make.randn(*shape),
        "gate": make.randn(*shape),
        "weight": make.randn(shape[-1], dtype=weight_dtype),
        **options,
    }


def _half_open(make: Inputs) -> dict[str, Any]:
    """Groups of equal magnitudes, which differ from group to group, behind gates of a half."""
    sizes = make.lengths([2, 32, 1], make.dtype).repeat_interleave(128)
    x = sizes.copysign(make.randn(5, 384))
    options = {"eps": 0.0, "activation": "sigmoid", "group_size": 128}
    return {"x": x, "gate": torch.zeros_like(x), "weight": torch.full_like(sizes, 6), **options}


def gated_rms_norm_cases() -> Iterator[Case]:
    small, every = _sizes(3, 11, 128), TRAINING | Check.REPEATABILITY | Check.CONFIGS
    yield Case("basic", "3x11x128", small, every, HALVES)
    yield Case("basic", "vector", _sizes(128), TRAINING)
    yield Case("basic", "no_eps", _sizes(9, 128, eps=0.0), TRAINING)
    for first in (False, True):
        name = "gate_first" if first else "gate_last"
        grouped = _sizes(2, 19, 384, group_size=128, gate_first=first, eps=0.7)
        yield Case("basic", f"{name}_groups", grouped, TRAINING)
        sigmoid = _sizes(9, 128, activation="sigmoid", gate_first=first)
        yield Case("basic", f"{name}_sigmoid", sigmoid, TRAINING)
        large = _sizes(4099, 1024, group_size=128, gate_first=first)
        yield Case("ragged", f"{name}_4099x1024", large, every, hardware=True)
    known = [Known("out", lambda arguments: 3 * arguments["x"].sign())]
    yield Case("basic", "half_open", _half_open, known=known)

    odd = _sizes(37, 111, group_size=37)
    yield Case("ragged", "37x3x37", odd, TRAINING, (torch.float32,))
    wide = _sizes(9, 20001, gate_first=True, weight_dtype=torch.float32)
    yield Case("ragged", "9x20001", wide, TRAINING)
    yield Case("ragged", "1301x128", _sizes(1301, 128), TRAINING)

    # float16 cannot hold these squares, nor float32 these exponentials.
    yield Case("extreme", "large", viewed(small, lambda x: x * 4000, "x"), TRAINING, HALVES)
    yield Case("extreme", "steep_gates", viewed(small, lambda x: x * 100, "gate"), TRAINING)
    zeros = viewed(small, torch.zeros_like, "x")
    yield Case("extreme", "zeros", zeros, TRAINING, known=[Known("out", 0.0)])
    yield Case("empty", "no_rows", _sizes(0, 128), TRAINING)
    yield Case("empty", "no_columns", _sizes(3, 0), TRAINING)

    names, grouped = ("x", "gate", "weight"), _sizes(9, 256, group_size=128)
    for view in (amid_poison, misaligned, every_other, first_repeated):
        yield Case("views", view.__name__, viewed(grouped, view, *names), TRAINING)
    yield Case("views", "transposed", viewed(small, column_major, "gate"), TRAINING)
    yield Case("poison", "around", viewed(odd, amid_poison, *names), TRAINING, (torch.float32,))
    yield Case("huge", "rows", _sizes(2**24 + 9, 128), batched=("x", "gate"))

    later = [_sizes(3, length, 128) for length in (20, 33)]
    yield Case("basic", "sizes", small, Check.TRACING, then=later)
    yield Case("basic", "replay", small, Check.STREAMS, then=[small] * 2)
    sweep = [_sizes(rows, 128 * (1 + rows % 3), group_size=128) for rows in (2, 3, 16, 135)]
    yield Case("basic", "sweep", _sizes(1, 128), Check.COMPILE_STORM, then=sweep)


def gated_rms_norm_backward_cases() -> Iterator[Case]:
    return backward_cases(
        gated_rms_norm_cases(), lambda make, given: {"grad": make.randn(*given["x"].shape), **given}
    )


def gated_rms_norm_workloads() -> Iterator[Workload]:
    peers = {"PyTorch": _plain, "torch.compile": compiled_peer(_plain)}
    heads = _sizes(2**20, 128)
    yield Workload("1048576x128", heads, peers, 0.85, "copy")
    yield Workload("backward 1048576x128", heads, peers, backward=True)
    groups = _sizes(16384, 8192, gate_first=True, group_size=1024)
    yield Workload("gate first 16384x8x1024", groups, peers, 0.85, "copy")


def _plain(
    x: Tensor, gate: Tensor, weight: Tensor, gate_first: bool = False, group_size: int = 128
) -> Tensor:
    opening = F.silu(gate.float())
    groups = (x * opening if gate_first else x).unflatten(-1, (-1, group_size))
    out = (groups * inverse_rms(groups, 1e-6)).flatten(-2) * weight
    return (out if gate_first else out * opening).to(x.dtype)
