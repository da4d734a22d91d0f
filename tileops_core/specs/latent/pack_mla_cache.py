"""Quantise rows of DeepSeek's latent cache to FP8."""

from collections.abc import Iterable, Iterator
from typing import Any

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
from tileops_core.checks import FLOATS, check_dtype
from tileops_core.spec import Output, Spec
from tileops_core.specs.latent.packing import LATENT, PACKED_BYTES, ROTARY, WIDTH, packed


class PackMLACache(Spec):
    """A row becomes 512 e4m3 codes, 4 float32 scales and its last 64 values in bfloat16.

    Each 128 channels have `scale = max(amax, 1e-4) / 448` and `code = x / scale`. Both divisions
    are correctly rounded in float32, and codes round to even, so all backends give the same bytes.
    """

    name = "pack_mla_cache"

    def infer(self, kv: Tensor) -> tuple[Output, ...]:
        check_dtype("kv", kv, FLOATS)
        if kv.dim() == 0 or kv.shape[-1] != WIDTH:
            raise ValueError(
                f"kv must be [..., {WIDTH}] ({LATENT} latent and {ROTARY} rotary channels), "
                f"got shape {list(kv.shape)}"
            )
        return (Output((*kv.shape[:-1], PACKED_BYTES), torch.uint8),)

    def reference(self, kv: Tensor) -> tuple[Tensor, ...]:
        return (packed(kv),)

    def flops(self, kv: Tensor, **_: Any) -> int:
        return 2 * kv.numel()

    def cases(self) -> Iterable[Case]:
        return _cases()

    def workloads(self) -> Iterable[Workload]:
        yield Workload("131072 rows", _rows(131072), {"PyTorch": packed})
        yield Workload("host", _rows(16), {"PyTorch": packed}, host=True)


def _rows(*shape: int) -> Arguments:
    return lambda make: {"kv": make.randn(*shape, WIDTH)}


def _cases() -> Iterator[Case]:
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
