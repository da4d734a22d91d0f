"""Quantise rows of DeepSeek's latent cache to FP8."""

from typing import Any

import torch
from torch import Tensor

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
