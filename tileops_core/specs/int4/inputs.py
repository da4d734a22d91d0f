"""Random INT4 calls."""

from typing import Any

import torch
from torch import Tensor

from tileops_core.cases import Arguments, Inputs
from tileops_core.specs.int4.packing import pack_scales, packed_shapes


def random_weight(
    make: Inputs, n: int, k: int, group_size: int = 128, ordered: bool = False
) -> dict[str, Any]:
    """Its padding is random too. Products with it are near 1, where a bias matters."""
    codes_shape, scales_shape = packed_shapes(n, k, group_size)
    zeros = _random_words(make, scales_shape) & 15
    scales = (make.randn(*scales_shape).abs() + 0.25) * (max(k, 1) ** -0.5 / 8)
    return {
        "codes": _random_words(make, codes_shape),
        "scales": pack_scales(scales, zeros),
        "order": make.shuffled(k) if ordered else None,
        "n": n,
        "k": k,
        "group_size": group_size,
    }


def _random_words(make: Inputs, shape: tuple[int, int]) -> Tensor:
    generator = torch.Generator(make.device).manual_seed(int(make.shuffled(1024)[0]))
    return torch.randint(
        -(2**31), 2**31, shape, dtype=torch.int32, device=make.device, generator=generator
    )


def product(
    m: int,
    n: int,
    k: int,
    group_size: int = 128,
    *,
    batch: tuple[int, ...] = (),
    bias: bool = False,
    ordered: bool = False,
) -> Arguments:
    return lambda make: {
        "a": make.randn(*batch, m, k),
        "bias": make.randn(n) if bias else None,
        **random_weight(make, n, k, group_size, ordered),
    }
