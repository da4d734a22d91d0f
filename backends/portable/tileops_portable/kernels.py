"""The portable kernels, for a backend to bind to its own target."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace

import torch

from tileops_portable.attention.kernel import FlashAttention, FlashAttentionBackward, FlashDecode
from tileops_portable.attention.problem import packed
from tileops_portable.gemm.kernel import TiledGemm
from tileops_portable.rows.activation_backward import ActivationBackward
from tileops_portable.rows.merge_attention import MergeAttention, MergeAttentionBackward
from tileops_portable.rows.rms_norm import RMSNorm
from tileops_portable.rows.rms_norm_backward import RMSNormBackward
from tileops_portable.rows.rope import Rope, RopeTableBackward
from tileops_portable.rows.write_cache import WriteCache
from tileops_portable.target import Target, TileKernel

KERNELS: dict[str, type[TileKernel]] = {
    "gemm": TiledGemm,
    "activation_backward": ActivationBackward,
    "attention": FlashAttention,
    "decode": FlashDecode,
    "attention_backward": FlashAttentionBackward,
    "attention_varlen": packed(FlashAttention),
    "attention_varlen_backward": packed(FlashAttentionBackward),
    "merge_attention": MergeAttention,
    "merge_attention_backward": MergeAttentionBackward,
    "write_cache": WriteCache,
    "rope": Rope,
    "rope_table_backward": RopeTableBackward,
    "rms_norm": RMSNorm,
    "rms_norm_backward": RMSNormBackward,
}


def bind(
    target_of: Callable[[torch.device], Target], kernels: Mapping[str, type[TileKernel]] = KERNELS
) -> SimpleNamespace:
    return SimpleNamespace(**{key: kernel(target_of) for key, kernel in kernels.items()})
