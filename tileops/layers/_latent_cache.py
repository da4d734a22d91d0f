"""A pool of DeepSeek's latent rows, and of its indexer's keys, shared by many sequences."""

from typing import Any

import torch
from torch import Tensor

from tileops.layers._handles import new_handle
from tileops.layers._pages import PagedCache
from tileops.layers._sizes import check_sizes
from tileops.layers._step import MAX_DECODED, Run, Step
from tileops_core.checks import check_flag
from tileops_core.specs.latent.packing import PACKED_BYTES, WIDTH


class LatentCacheStep(Step):
    """Where one forward pass's new tokens go, for every layer. `PagedLatentCache.append` makes it.

    Its index tensors are those of `CacheStep`.
    """

    latents: tuple[Tensor, ...]

    def __init__(self, cache: "PagedLatentCache", *rest: Any) -> None:
        self.latents = cache.latents
        self._index_keys = cache._pools("index_keys") if cache._indexed else ()
        self._index_scales = cache._pools("index_scales") if cache._fp8 else ()
        super().__init__(cache, *rest)
        self._only_decodes = self._uniform and self._most_new <= MAX_DECODED

    def _register(self) -> None:
        super()._register()
        # A tensor, as a compiled graph would specialise on a number.
        self._handle = torch.tensor(new_handle(self), device="cpu")

    def _pools(self) -> tuple[Tensor, ...]:
        return self.latents

    def _groups(self) -> tuple[Run, ...]:
        """The runs. A single one comes from shapes, so that one graph decodes any batch."""
        if self._only_decodes:
            return (Run(0, 0, self._places.batch, self._each(), None),)
        return self._runs

    @property
    def _fp8(self) -> bool:
        return self.latents[0].dtype == torch.uint8

    def _check(self, tokens: int, width: int) -> None:
        needed = [self._places.tokens, WIDTH if self._fp8 else self.latents[0].shape[2]]
        if [tokens, width] != needed:
            raise ValueError(
                f"this step of the cache takes latents of shape {needed} (new tokens, "
                f"kv_lora_rank + qk_rope_head_dim), got {[tokens, width]}"
            )

    def _gather(self, pool: Tensor, run: Run, first: int, end: int) -> Tensor:
        """A copy of the rows `first` up to `end` of a run's sequences, `[batch, row, ...]`.

        Rows past a sequence's length are zeros, as the table may name another's page there.
        """
        page, sequences = pool.shape[1], slice(run.sequence, run.sequence + run.batch)
        pages = self._places.block_table[sequences, first // page : -(-end // page)]
        rows = pool[pages].flatten(1, 2).narrow(1, first % page, end - first)
        owned = torch.arange(first, end, device=pool.device) < self._places.kv_len[sequences, None]
        return rows.where(owned[..., None], 0)


class PagedLatentCache(PagedCache[LatentCacheStep]):
    """The cache of `MultiHeadLatentAttention` and `DeepSeekSparseAttention`, for all layers.

    Its methods are those of `PagedKVCache`. `latents[layer]` is `[num_pages, page_size, width]`.

    Args:
        width: the layers' `kv_lora_rank + qk_rope_head_dim`.
        index_head_dim: also hold the indexer's keys, as `DeepSeekSparseAttention` needs.
        fp8: for `DeepSeekSparseAttention` at DeepSeek's widths, hold latents as `pack_mla_cache`
            gives them, and the indexer's keys in e4m3 with a scale each.
    """

    _step_type = LatentCacheStep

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
