"""PyTorch's attention, which the benchmark times beside ours."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

LLAMA = (32, 8)  # Query heads and key heads.


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool = False, **_: Any) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)
    return out.transpose(1, 2)


def sdpa_of_whole_heads(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """PyTorch's only fused kernel for heads over 256 takes no shared ones."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    return sdpa(q, k, v, **options)


def sdpa_on(backend: SDPBackend) -> Callable[..., Tensor]:
    def run(**arguments: Any) -> Tensor:
        with sdpa_kernel(backend):
            return sdpa(**arguments)

    return run


SOFTMAX_RIVAL = {
    "cuDNN causal attention": partial(sdpa_on(SDPBackend.CUDNN_ATTENTION), causal=True)
}
"""For ops that PyTorch lacks: the softmax attention that they stand in for."""


_H100, _H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"


def _recorded(peer: str, h100: float, h200: float) -> dict[str, dict[str, float]]:
    """From the microseconds that its source of mid-2026 took, timed by our method."""
    return {peer: {_H100: h100 / 1e6, _H200: h200 / 1e6}}


flash_attention_3 = partial(_recorded, "FlashAttention-3")
flash_mla = partial(_recorded, "FlashMLA")
flash_linear_attention = partial(_recorded, "flash-linear-attention")  # Version 0.6.2.
