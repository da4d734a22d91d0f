"""The FP8 form of DeepSeek's latent cache, in FlashMLA's layout."""

import torch
from torch import Tensor

from tileops_core.checks import FP8

LATENT, ROTARY, GROUP = 512, 64, 128
WIDTH = LATENT + ROTARY
_SECTIONS = (LATENT, 4 * LATENT // GROUP, 2 * ROTARY)
PACKED_BYTES = sum(_SECTIONS)


def packed(kv: Tensor) -> Tensor:
    latent, rotary = kv.detach().float().split([LATENT, ROTARY], -1)
    codes, scales = quantized(latent.unflatten(-1, (LATENT // GROUP, GROUP)))
    parts = (codes.flatten(-2), scales, rotary.bfloat16())
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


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
