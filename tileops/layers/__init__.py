"""Modules that own parameters and run on TileOPs."""

from tileops.layers._attention import GroupedQueryAttention, MultiHeadAttention
from tileops.layers._kv_cache import CacheFullError, CacheStep, PagedKVCache
from tileops.layers._linear import Linear
from tileops.layers._norm import RMSNorm

__all__ = [
    "CacheFullError",
    "CacheStep",
    "GroupedQueryAttention",
    "Linear",
    "MultiHeadAttention",
    "PagedKVCache",
    "RMSNorm",
]
