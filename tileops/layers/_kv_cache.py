"""A pool of key and value pages, shared by many sequences."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tileops.functional import attention, attention_varlen
from tileops.layers._pages import PagedCache, Step, check_layer
from tileops.layers._sizes import check_sizes


@dataclass(frozen=True, eq=False)
class CacheStep(Step):
    """Where one forward pass's new tokens go, for every layer. `PagedKVCache.append` makes it.

    The `T` tokens are in the order of their `B` sequences. All index tensors are int32.
    """

    keys: tuple[Tensor, ...] = field(repr=False)
    values: tuple[Tensor, ...] = field(repr=False)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Store the new tokens' `k` and `v`, and attend over all that their sequences hold.

        `q`, `k` and `v` are `[T, head, channel]`; the options are those of `attention`.
        """
        self._check(layer, k.shape, v.shape)
        keys, values = self._store(self.keys[layer], k), self._store(self.values[layer], v)
        options |= {"kv_len": self.kv_len, "block_table": self.block_table, "return_lse": False}
        batch, tokens = self.kv_len.shape[0], self.slots.shape[0]
        out: Tensor
        if tokens == batch * self._most_new:  # Equal counts can reach the decode kernels.
            out = attention(q.unflatten(0, (batch, self._most_new)), keys, values, **options)
            return out.flatten(0, 1)
        room = self.block_table.shape[1] * keys.shape[1]
        out = attention_varlen(
            q, keys, values, self.cu_seqlens, None, self._most_new, room, **options
        )
        return out

    def _check(self, layer: int, k_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> None:
        check_layer(layer, len(self.keys))
        for name, shape, pool in (("k", k_shape, self.keys), ("v", v_shape, self.values)):
            needed = (self.slots.shape[0], *pool[layer].shape[2:])
            if tuple(shape) != needed:
                raise ValueError(
                    f"this step of the cache takes {name} of shape {list(needed)} (new tokens, "
                    f"key heads, head size), got {list(shape)}"
                )


class PagedKVCache(PagedCache[CacheStep]):
    """Keys and values for all layers of a model, in pages that sequences take as they grow.

    `keys[layer]` and `values[layer]` are `[num_pages, page_size, num_kv_heads, channel]`. They
    follow `.to()`, and are left out of the state dict. Not safe to change from several threads.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        num_layers: int = 1,
        v_head_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_pages, page_size, num_layers)
        v_head_dim = head_dim if v_head_dim is None else v_head_dim
        check_sizes(num_kv_heads=num_kv_heads, head_dim=head_dim, v_head_dim=v_head_dim)
        self._add_pools("keys", num_kv_heads, head_dim, device=device, dtype=dtype)
        self._add_pools("values", num_kv_heads, v_head_dim, device=device, dtype=dtype)

    @property
    def keys(self) -> tuple[Tensor, ...]:
        return self._pools("keys")

    @property
    def values(self) -> tuple[Tensor, ...]:
        return self._pools("values")

    def _step(self, **places: Any) -> CacheStep:
        return CacheStep(keys=self.keys, values=self.values, **places)
