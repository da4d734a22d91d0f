"""Cases for `dequantize_mxfp4`."""

import math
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
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.experts.mxfp4 import GROUP


def random_mxfp4(make: Inputs, experts: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Codes and scales. Neighbouring scales differ, and products with them are near 1."""
    whole = Inputs(torch.uint8, make.device, seed=int(make.shuffled(1024)[0]))
    usual = 125 - round(math.log2(max(k, 1)) / 2)
    scales = whole.integers(usual - 1, usual + 1, experts, n, k // GROUP)
    return whole.integers(0, 255, experts, n, k // 2), scales


def _expansion(experts: int, n: int, k: int) -> Arguments:
    def arguments(make: Inputs) -> dict[str, Any]:
        codes, scales = random_mxfp4(make, experts, n, k)
        return {"codes": codes, "scales": scales, "dtype": make.dtype}

    return arguments


def _every_code(scale: int) -> Arguments:
    """The first 16 bytes have the codes 0 to 15 in their low nibbles."""
    return lambda make: {
        "codes": make.lengths(range(256), torch.uint8).view(1, 1, 256),
        "scales": make.lengths([scale] * 16, torch.uint8).view(1, 1, 16),
        "dtype": make.dtype,
    }


def dequantize_mxfp4_cases() -> Iterator[Case]:
    small = _expansion(3, 5, 96)
    yield Case("basic", "3x5x96", small, Check.VALUES | Check.CONFIGS, HALVES)
    yield Case("ragged", "2x3x2880", _expansion(2, 3, 2880))
    for scale in (0, 127, 252):
        values = {2: 0.5, 10: 3.0, 14: 6.0, 26: -3.0}
        known = [Known("out", x * 2.0 ** (scale - 127), (0, 0, at)) for at, x in values.items()]
        yield Case("extreme", f"scale_{scale}", _every_code(scale), known=known)
    yield Case("extreme", "scale_of_nan", _every_code(255), gives_nan=True)
    yield Case("empty", "no_rows", _expansion(2, 0, 32))
    for view in (misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, "codes", "scales"))
    yield Case("basic", "sizes", small, Check.TRACING, then=[_expansion(4, 6, 64)])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small])
    sweep = [_expansion(n, n, 32 * n) for n in (2, 3, 9)]
    yield Case("basic", "sweep", _expansion(1, 1, 32), Check.COMPILE_STORM, then=sweep)
