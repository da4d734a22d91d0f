"""Modules that own parameters and run on TileOPs."""

from tileops.layers._attention import GroupedQueryAttention, MultiHeadAttention
from tileops.layers._kv_cache import CacheStep, PagedKVCache
from tileops.layers._latent_attention import MultiHeadLatentAttention
from tileops.layers._latent_cache import LatentCacheStep, PagedLatentCache
from tileops.layers._linear import Linear
from tileops.layers._mlp import GatedMLP
from tileops.layers._moe import MoE
from tileops.layers._norm import LayerNorm, RMSNorm
from tileops.layers._pages import CacheFullError
from tileops.layers._quantized import FP8Linear, Int4Linear
from tileops.layers._sparse_attention import DeepSeekSparseAttention

__all__ = [
    "CacheFullError",
    "CacheStep",
    "DeepSeekSparseAttention",
    "FP8Linear",
    "GatedMLP",
    "GroupedQueryAttention",
    "Int4Linear",
    "LatentCacheStep",
    "LayerNorm",
    "Linear",
    "MoE",
    "MultiHeadAttention",
    "MultiHeadLatentAttention",
    "PagedKVCache",
    "PagedLatentCache",
    "RMSNorm",
]
