"""A pool of key and value pages, shared by many sequences."""

from typing import Any

import torch
from torch import Tensor

from tileops.functional import attention, attention_varlen
from tileops.layers._pages import PagedCache
from tileops.layers._sizes import check_sizes, check_tensor
from tileops.layers._step import Step
from tileops_core.checks import check_count


class CacheStep(Step):
    """Where one forward pass's new tokens go, for every layer. `PagedKVCache.append` makes it.

    The `T` tokens are in the order of their `B` sequences. All index tensors are int32.
    """

    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]

    def __init__(self, cache: "PagedKVCache", *rest: Any) -> None:
        self.keys, self.values = cache.keys, cache.values
        super().__init__(cache, *rest)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Store the new tokens' `k` and `v`, and attend over all that their sequences hold.

        `q`, `k` and `v` are `[T, head, channel]`. The options are those of `attention_varlen`,
        less the two that the step supplies, `kv_len` and `block_table`.

        Returns:
            `out [T, head, channel]`, or with `return_lse`, `(out, lse [head, T])`.
        """
        check_count("layer", layer)
        return self._visit(layer, None, self._check_and_attend, layer, q, k, v, options)

    def _pools(self) -> tuple[Tensor, ...]:
        return self.keys

    def _check_and_attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Any:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, tensor)
        for name in ("kv_len", "block_table"):
            if name in options:
                raise TypeError(f"attend takes no {name}, as it uses the step's own")
        if q.dim() != 3 or q.shape[0] != self._places.tokens:
            raise ValueError(
                f"q must be [{self._places.tokens}, head, channel] for this step's new tokens, "
                f"got shape {list(q.shape)}"
            )
        self._check(layer, k.shape, v.shape)
        return self._attend(layer, q, k, v, **options)

    def _attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False, **options: Any
    ) -> Any:
        places = self._places
        keys, values = self._store(self.keys[layer], k), self._store(self.values[layer], v)
        options |= {"kv_len": places.kv_len, "block_table": places.block_table, "return_lse": True}
        if self._uniform:  # Equal counts can reach the decode kernels.
            rows = q.unflatten(0, (places.batch, self._each()))
            out, lse = attention(rows, keys, values, **options)
            out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1) if return_lse else None
        else:
            room = places.block_table.shape[1] * keys.shape[1]
            out, lse = attention_varlen(
                q, keys, values, places.cu_seqlens, None, self._most_new, room, **options
            )
        return (out, lse) if return_lse else out

    def _check(self, layer: int, k_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> None:
        for name, shape, pool in (("k", k_shape, self.keys), ("v", v_shape, self.values)):
            needed = (self._places.tokens, *pool[layer].shape[2:])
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

    _step_type = CacheStep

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
