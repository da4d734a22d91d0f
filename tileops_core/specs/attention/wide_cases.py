"""Heads of over 256 channels, such as Gemma 4's."""

from collections.abc import Iterator

from tileops_core.cases import Case, Check, amid_poison, viewed
from tileops_core.specs.attention.inputs import QKV, dense, packed, packed_on_pages, square

_TRAINING = Check.VALUES | Check.GRADIENTS
_OUT = ("lse",)


def dense_wide_cases() -> Iterator[Case]:
    wide = dense(1, 70, 90, dim=512, causal=True)
    yield Case("basic", "d512", wide, _TRAINING | Check.REPEATABILITY, unused=_OUT)
    yield Case("views", "d512", viewed(wide, amid_poison, *QKV), _TRAINING, unused=_OUT)
    uneven = dense(2, 20, 40, dim=72, v_dim=300, kv_len=[33, 40], sinks=True)
    yield Case("ragged", "d72_v300", uneven, _TRAINING)
    large = square(2, 1100, (8, 2), 512)
    yield Case("ragged", "d512_1100", large, _TRAINING | Check.CONFIGS, unused=_OUT, hardware=True)
    decoding = dense(3, 1, 5000, (8, 2), 512, kv_len=[5000, 1, 777])
    yield Case("ragged", "d512_decode", decoding, Check.VALUES | Check.CONFIGS, hardware=True)


def varlen_wide_cases() -> Iterator[Case]:
    step = packed_on_pages([1, 20, 0], [150, 45, 7], 160, 16, dim=512, causal=True)
    yield Case("ragged", "d512_pages", step)
    prompts = packed([0, 300, 301, 1000], heads=(8, 2), dim=512, causal=True)
    yield Case("ragged", "d512", prompts, _TRAINING, unused=_OUT, hardware=True)
