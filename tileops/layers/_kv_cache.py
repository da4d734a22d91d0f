"""A pool of key and value pages, shared by many sequences."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tileops.functional import attention, attention_varlen
from tileops.functional._fused import write_rotated_
from tileops.layers._pages import PagedCache
from tileops.layers._plain import is_plain_tensor
from tileops.layers._rotary import Rotary, rotary_tables
from tileops.layers._sizes import check_sizes, check_tensor
from tileops.layers._step import Step
from tileops_core.checks import FP8, check_count
from tileops_core.plan import is_capturing


class CacheStep(Step):
    """Where one forward pass's new tokens go, for every layer. `PagedKVCache.append` makes it.

    The `T` tokens are in the order of their `B` sequences. All index tensors are int32.
    """

    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]

    def __init__(self, cache: "PagedKVCache", *rest: Any) -> None:
        self.keys, self.values = cache.keys, cache.values
        self._scales = cache._scales if self.keys[0].dtype == FP8 else ()
        self._tables: dict[tuple[int, float, torch.dtype], Rotary] = {}
        super().__init__(cache, *rest)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Store the new tokens' `k` and `v`, and attend over all that their sequences hold.

        `q`, `k` and `v` are `[T, head, channel]`. The options are those of `attention_varlen`,
        less those that the step supplies: `kv_len`, `block_table`, `k_scale` and `v_scale`.

        Returns:
            `out [T, head, channel]`, or with `return_lse`, `(out, lse [head, T])`.
        """
        check_count("layer", layer)
        return self._visit(layer, None, self._check_and_attend, layer, q, k, v, options)

    def _pools(self) -> tuple[Tensor, ...]:
        return self.keys

    def _runs_like(self, other: Self) -> bool:
        mixes = not self._uniform and other._places.tokens == self._places.tokens
        return mixes or super()._runs_like(other)

    def _check_and_attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Any:
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            check_tensor(name, tensor)
        for name in ("kv_len", "block_table", "k_scale", "v_scale"):
            if name in options:
                raise TypeError(f"attend takes no {name}, as it uses the step's own")
        if q.dim() != 3 or q.shape[0] != self._places.tokens:
            raise ValueError(
                f"q must be [{self._places.tokens}, head, channel] for this step's new tokens, "
                f"got shape {list(q.shape)}"
            )
        self._check(layer, k.shape, v.shape)
        return self._attend(layer, q, k, v, rotary=None, **options)

    def _can_rotate(self, k: Tensor, v: Tensor, rotary: Rotary) -> bool:
        tensors = (k, v, *rotary)
        plain = all(is_plain_tensor(each) and not each.requires_grad for each in tensors)
        alike = k.dtype is v.dtype is self.keys[0].dtype
        return plain and alike and all(table.shape[:-1] == k.shape[:-2] for table in rotary)

    def _rotary_tables(self, dim: int, theta: float, dtype: torch.dtype) -> Rotary:
        """For `positions`. Every layer wants the same ones, so they are kept, and `copy_` renews
        them. Those made in a capture would hold nothing until a replay."""
        positions = self.positions
        if is_compiling():
            return rotary_tables(positions, dim, theta, dtype)
        if (form := (dim, theta, dtype)) not in self._tables:
            if is_capturing(positions.device):
                return rotary_tables(positions, *form)
            with torch.inference_mode(False):
                self._tables[form] = rotary_tables(positions, *form)
        return self._tables[form]

    def copy_(self, later: Self) -> Self:
        super().copy_(later)
        for form, tables in self._tables.items():
            for table, renewed in zip(
                tables, rotary_tables(self._places.positions, *form), strict=True
            ):
                table.copy_(renewed)
        return self

    def _attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_lse: bool = False,
        out: Tensor | None = None,
        rotary: Sequence[Tensor] | None = None,
        **options: Any,
    ) -> Any:
        """With `rotary`, `k` is turned on its way into the cache."""
        places = self._places
        k_scale, v_scale = self._scales[layer] if self._scales else (None, None)
        keys, values = self.keys[layer], self.values[layer]
        if rotary is None:
            keys, values = self._store(keys, k, k_scale), self._store(values, v, v_scale)
        else:
            write_rotated_(keys, values, k, v, places.slots, *rotary)
        options |= {"kv_len": places.kv_len, "block_table": places.block_table, "return_lse": True}
        options |= {"k_scale": k_scale, "v_scale": v_scale}
        if self._uniform:  # Equal counts can reach the decode kernels.
            shape = (places.batch, self._each())
            options["out"] = None if out is None else out.unflatten(0, shape)
            rows, lse = attention(q.unflatten(0, shape), keys, values, **options)
            out = rows.flatten(0, 1) if out is None else out
            lse = lse.transpose(0, 1).flatten(1) if return_lse else None
        else:  # The hints are those of any mix, which a graph may replay.
            hints = (places.tokens, places.block_table.shape[1] * keys.shape[1])
            out, lse = attention_varlen(
                q, keys, values, places.cu_seqlens, None, *hints, out=out, **options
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

    Args:
        dtype: with `torch.float8_e4m3fn` it holds twice the tokens, and stays FP8 under `.to()`.
        k_scale, v_scale: for FP8, a key is stored as `k / k_scale`, which saturates at ±448. Each
            is a number, or broadcasts to `[num_layers, num_kv_heads]`; 1 by default.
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
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
    ) -> None:
        super().__init__(num_pages, page_size, num_layers)
        v_head_dim = head_dim if v_head_dim is None else v_head_dim
        check_sizes(num_kv_heads=num_kv_heads, head_dim=head_dim, v_head_dim=v_head_dim)
        self._add_pools("keys", num_kv_heads, head_dim, device=device, dtype=dtype)
        self._add_pools("values", num_kv_heads, v_head_dim, device=device, dtype=dtype)
        # Not buffers, which `.to(dtype)` would round and `to_empty` would lose.
        self._host_scales = [
            _checked_scale(name, scale, dtype, (num_layers, num_kv_heads))
            for name, scale in (("k_scale", k_scale), ("v_scale", v_scale))
        ]
        self._place_scales()

    @property
    def keys(self) -> tuple[Tensor, ...]:
        return self._pools("keys")

    @property
    def values(self) -> tuple[Tensor, ...]:
        return self._pools("values")

    def _place_scales(self) -> None:
        device = self.keys[0].device
        self._scales = tuple(
            tuple(x if x is None else x[layer].to(device, copy=True) for x in self._host_scales)
            for layer in range(self._num_layers)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_codes(pool: Tensor) -> Tensor:
            if pool.dtype != FP8:
                return fn(pool)
            moved = fn(codes := pool.view(torch.uint8))
            return pool if moved is codes else moved.view(FP8)

        device = self.keys[0].device
        super()._apply(keeping_codes, recurse)
        if self.keys[0].device != device:  # A graph may hold the old ones.
            self._place_scales()
        return self


def _checked_scale(
    name: str, scale: Tensor | float | None, dtype: torch.dtype | None, shape: tuple[int, int]
) -> Tensor | None:
    if scale is None:
        return None
    if dtype != FP8:
        raise ValueError(f"{name} is for a cache of {FP8}, got dtype={dtype}")
    given = torch.as_tensor(scale, dtype=torch.float32, device="cpu").detach()
    sizes = zip(reversed(given.shape), reversed(shape), strict=False)
    if given.dim() > 2 or any(size not in (1, needed) for size, needed in sizes):
        raise ValueError(
            f"{name} must broadcast to {list(shape)} (layers, key heads), "
            f"got shape {list(given.shape)}"
        )
    if not (given.isfinite() & (given > 0)).all():
        raise ValueError(f"{name} must be finite and above 0, got {scale}")
    return given.expand(shape).clone()
