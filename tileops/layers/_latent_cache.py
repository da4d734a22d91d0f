"""A pool of DeepSeek's latent rows, and of its indexer's keys, shared by many sequences."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tileops.layers._pages import PagedCache, Run, Step, check_layer
from tileops.layers._sizes import check_sizes
from tileops_core.checks import check_flag
from tileops_core.specs.latent.packing import PACKED_BYTES, WIDTH


@dataclass(frozen=True, eq=False)
class LatentCacheStep(Step):
    """Where one forward pass's new tokens go, for every layer. `PagedLatentCache.append` makes it.

    Its index tensors are those of `CacheStep`.
    """

    latents: tuple[Tensor, ...] = field(repr=False)
    _index_keys: tuple[Tensor, ...] = field(repr=False)
    _index_scales: tuple[Tensor, ...] = field(repr=False)

    @property
    def _fp8(self) -> bool:
        return self.latents[0].dtype == torch.uint8

    def _check(self, layer: int, tokens: int, width: int) -> None:
        check_layer(layer, len(self.latents))
        needed = [self.slots.shape[0], WIDTH if self._fp8 else self.latents[0].shape[2]]
        if [tokens, width] != needed:
            raise ValueError(
                f"this step of the cache takes latents of shape {needed} (new tokens, "
                f"kv_lora_rank + qk_rope_head_dim), got {[tokens, width]}"
            )

    def _gather(self, pool: Tensor, run: Run, first: int, end: int) -> Tensor:
        """A copy of some of the rows of a sequence that prefills."""
        page = pool.shape[1]
        pages = self.block_table[run.sequence, first // page : -(-end // page)]
        return pool[pages].flatten(0, 1).narrow(0, first % page, end - first)


class PagedLatentCache(PagedCache[LatentCacheStep]):
    """The cache of `MultiHeadLatentAttention` and `DeepSeekSparseAttention`, for all layers.

    Its methods are those of `PagedKVCache`. `latents[layer]` is `[num_pages, page_size, width]`.

    Args:
        width: the layers' `kv_lora_rank + qk_rope_head_dim`.
        index_head_dim: also hold the indexer's keys, as `DeepSeekSparseAttention` needs.
        fp8: for `DeepSeekSparseAttention` at DeepSeek's widths, hold latents as `pack_mla_cache`
            gives them, and the indexer's keys in e4m3 with a scale each.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        width: int = WIDTH,
        *,
        num_layers: int = 1,
        index_head_dim: int | None = None,
        fp8: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_pages, page_size, num_layers)
        check_sizes(width=width)
        check_flag("fp8", fp8)
        if fp8 and (width != WIDTH or index_head_dim is None):
            raise ValueError(
                f"fp8 needs a width of {WIDTH} and an index_head_dim, "
                f"got {width} and {index_head_dim}"
            )
        self._indexed, self._fp8 = index_head_dim is not None, fp8
        # Codes and scales are held as bytes, which `.to(dtype)` leaves alone.
        stored = {"device": device, "dtype": torch.uint8 if fp8 else dtype}
        self._add_pools("latents", PACKED_BYTES if fp8 else width, **stored)
        if index_head_dim is not None:
            check_sizes(index_head_dim=index_head_dim)
            self._add_pools("index_keys", index_head_dim, **stored)
        if fp8:
            self._add_pools("index_scales", torch.float32.itemsize, **stored)

    @property
    def latents(self) -> tuple[Tensor, ...]:
        return self._pools("latents")

    def _step(self, **places: Any) -> LatentCacheStep:
        return LatentCacheStep(
            latents=self.latents,
            _index_keys=self._pools("index_keys") if self._indexed else (),
            _index_scales=self._pools("index_scales") if self._fp8 else (),
            **places,
        )
