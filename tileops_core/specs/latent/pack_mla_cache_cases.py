"""Cases and workloads for `pack_mla_cache`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tileops_core.cases import (
    HALVES,
    Arguments,
    Case,
    Check,
    Known,
    Workload,
    amid_poison,
    every_other,
    misaligned,
    viewed,
)
from tileops_core.specs.latent.packing import LATENT, ROTARY, WIDTH, packed


def pack_mla_cache_cases() -> Iterator[Case]:
    small = _rows(3, 7)
    yield Case("basic", "3x7", small, Check.VALUES | Check.CONFIGS | Check.REPEATABILITY, HALVES)
    yield Case("ragged", "one_row", _rows())
    yield Case("ragged", "301_rows", _rows(301))
    yield Case("ragged", "70001_rows", _rows(70001), hardware=True)

    # -448 is 0xFE in e4m3, 0.5 is 0x3F000000 in float32, and -224 is 0xC360 in bfloat16.
    row = torch.tensor([0xFE] * LATENT + [0, 0, 0, 0x3F] * 4 + [0x60, 0xC3] * ROTARY)
    constant = viewed(small, lambda kv: kv.fill_(-224), "kv")
    yield Case("basic", "layout", constant, known=[Known("out", lambda _: row)])
    zeros = [Known("out", 0, (..., slice(LATENT)))]
    yield Case("extreme", "zeros", viewed(small, torch.zeros_like, "kv"), known=zeros)

    def uneven(kv: Tensor) -> Tensor:
        """Groups from far below the least scale to near float16's limit."""
        return kv * torch.logspace(-9, 4, WIDTH, device=kv.device).to(kv.dtype)

    yield Case("extreme", "uneven_groups", viewed(small, uneven, "kv"), dtypes=HALVES)
    yield Case("empty", "no_rows", _rows(0))
    for view in (amid_poison, misaligned, every_other):
        yield Case("views", view.__name__, viewed(small, view, "kv"))
    yield Case("huge", "rows", _rows(2**31 // WIDTH + 9), batched=("kv",))
    yield Case("basic", "sizes", small, Check.TRACING, then=[_rows(4, 9)])
    yield Case("basic", "replay", small, Check.STREAMS, then=[small] * 2)
    sweep = [_rows(count) for count in (2, 17, 64, 300)]
    yield Case("basic", "sweep", _rows(1), Check.COMPILE_STORM, then=sweep)


def pack_mla_cache_workloads() -> Iterator[Workload]:
    yield Workload("131072 rows", _rows(131072), {"PyTorch": packed})
    yield Workload("host", _rows(16), {"PyTorch": packed}, host=True)


def _rows(*shape: int) -> Arguments:
    return lambda make: {"kv": make.randn(*shape, WIDTH)}
