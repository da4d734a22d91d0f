"""Prompts and training steps for which FlashAttention-3's times are recorded."""

from collections.abc import Iterator

from tileops_core.cases import Workload
from tileops_core.specs.attention.inputs import boundaries, packed, square
from tileops_core.specs.attention.peers import LLAMA, flash_attention_3

_FORWARD_FLOOR = 0.97


def dense_prompts() -> Iterator[Workload]:
    for name, arguments, times in (
        ("causal prefill 4x4096", square(4, 4096, LLAMA, 128), (782, 769)),
        ("causal prefill 1x16384", square(1, 16384, LLAMA, 128), (2878, 2857)),
        ("full prefill 4x4096", square(4, 4096, LLAMA, 128, causal=False), (1500, 1476)),
        ("causal 2x8192 64/8 D64", square(2, 8192, (64, 8), 64), (1971, 1969)),
    ):
        yield Workload(name, arguments, floor=_FORWARD_FLOOR, recorded=flash_attention_3(*times))
    exact = square(4, 4096, LLAMA, 128, deterministic=True)
    for name, arguments, floor, times in (
        ("backward 8x2048 32/32 D64", square(8, 2048, (32, 32), 64), 0.93, (871, 814)),
        ("backward deterministic 4x4096", exact, 0.85, (3291, 3042)),
    ):
        recorded = flash_attention_3(*times)
        yield Workload(name, arguments, floor=floor, recorded=recorded, backward=True)


def short_prompts() -> Workload:
    """The lengths are `1024·u²`, for evenly spread `u` in no order."""
    lengths = [max(round(1024 * ((37 * b % 64 + 0.5) / 64) ** 2), 1) for b in range(64)]
    arguments = packed(boundaries(*lengths), heads=LLAMA, causal=True)
    recorded = flash_attention_3(316, 305)
    return Workload("64 prompts of 1..1024", arguments, floor=_FORWARD_FLOOR, recorded=recorded)
