"""The FP8 form of DeepSeek's latent cache, in FlashMLA's layout."""

from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import FLOATS, FP8, check_dtype
from tileops_core.spec import Output, Spec

LATENT, ROTARY, GROUP = 512, 64, 128
WIDTH = LATENT + ROTARY
_SECTIONS = (LATENT, 4 * LATENT // GROUP, 2 * ROTARY)
PACKED_BYTES = sum(_SECTIONS)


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
        latent, rotary = kv.detach().float().split([LATENT, ROTARY], -1)
        codes, scales = quantized(latent.unflatten(-1, (LATENT // GROUP, GROUP)))
        parts = (codes.flatten(-2), scales, rotary.bfloat16())
        return (torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1),)

    def flops(self, kv: Tensor, **_: Any) -> int:
        return 2 * kv.numel()


def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 codes of `x`, and a float32 scale for each row."""
    wide = x.float()
    # By a tensor: on a GPU, PyTorch multiplies by a Python divisor's rounded reciprocal.
    scales = wide.abs().amax(-1).clamp_min(1e-4) / wide.new_full((), torch.finfo(FP8).max)
    return (wide / scales[..., None]).to(FP8), scales


def unpacked(packed: Tensor, dtype: torch.dtype) -> Tensor:
    sections = zip(
        packed.split(list(_SECTIONS), -1), (FP8, torch.float32, torch.bfloat16), strict=True
    )
    wide = torch.promote_types(dtype, torch.float32)
    codes, scales, rotary = (
        part.clone(memory_format=torch.contiguous_format).view(stored).to(wide)
        for part, stored in sections
    )
    return torch.cat([codes * scales.repeat_interleave(GROUP, -1), rotary], -1).to(dtype)
