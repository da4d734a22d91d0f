"""DeepSeek's sparse attention: latent attention over the tokens that an indexer picks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.functional import index_scores, pack_mla_cache, sparse_mla, topk_indices
from tileops.layers._indexer import Indexer
from tileops.layers._latent_attention import MultiHeadLatentAttention, joined
from tileops.layers._latent_cache import LatentCacheStep
from tileops.layers._rotary import Rotary
from tileops.layers._sequences import Sequences
from tileops.layers._sizes import check_multiples, check_sizes
from tileops.layers._split import check_same_heads
from tileops.layers._step import Run
from tileops_core.checks import FP8
from tileops_core.specs.latent.packing import LATENT, quantized, unpacked

# Queries go in chunks, so that scratch memory stays near 2 GiB however long the sequence is.
_CHUNK_TOKENS = 4096
_CHUNK_SCORES = 1 << 28
_CHUNK_EXPANDED_ROWS = 16384

_Pick = Callable[[slice, Tensor, Tensor], Tensor]
"""From some tokens, and the indexer's queries and weights for them, to rows of the latents."""
_Mix = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries' channels for content and for place, and those rows, to each head's output."""


class DeepSeekSparseAttention(MultiHeadLatentAttention):
    """`MultiHeadLatentAttention`, with its options, where a token attends to only the `index_topk`
    tokens that score highest with an indexer. It takes the state dict of `DeepseekV32Attention`.

    The choice is discrete, so the indexer's parameters get no gradient.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        index_n_heads: int = 64,
        index_head_dim: int = 128,
        index_topk: int = 2048,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        check_sizes(index_n_heads=index_n_heads, index_topk=index_topk)
        check_multiples(16, index_head_dim=index_head_dim)
        if index_head_dim < self.qk_rope_head_dim:
            raise ValueError(
                f"index_head_dim must be at least qk_rope_head_dim, {self.qk_rope_head_dim}, "
                f"got {index_head_dim}"
            )
        self.index_topk = index_topk
        factory = {name: options.get(name) for name in ("device", "dtype")}
        rank = self.q_lora_rank or hidden_size
        self.indexer = Indexer(hidden_size, rank, index_n_heads, index_head_dim, **factory)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, index_topk={self.index_topk}"

    def _check_contents(self, cache: LatentCacheStep) -> None:
        held = cache._index_keys[0].shape[2] if cache._index_keys else None
        if held != self.indexer.head_dim:
            raise ValueError(
                f"the cache's index_head_dim must be the layer's, {self.indexer.head_dim}, "
                f"got {held}"
            )
        if cache._fp8 and self.kv_lora_rank != LATENT:
            raise ValueError(
                f"an fp8 cache needs a kv_lora_rank of {LATENT}, got {self.kv_lora_rank}"
            )

    def _without_cache(self, x: Tensor, rotary: Rotary, sequences: Sequences) -> Tensor:
        start, end = sequences.causal_bounds(x)
        flat = x.flatten(0, -2)
        count = flat.shape[0]
        span = count if sequences.cu_seqlens is not None else x.shape[1]
        with torch.no_grad():
            keys = self.indexer.keys(flat, rotary)

        def pick(tokens: slice, q: Tensor, weights: Tensor) -> Tensor:
            first = tokens.start // max(span, 1) * span  # Earlier rows of a batch are never seen.
            bounds = ((b[tokens] - first).clamp(0, tokens.stop - first) for b in (start, end))
            scores = index_scores(q, keys[first : tokens.stop], weights, *bounds)
            picked = topk_indices(scores, max(min(self.index_topk, span), 1))
            return (picked + first).where(picked >= 0, -1)

        latents = self._latents(flat, rotary)
        if self._can_absorb():
            mix = partial(self._mix_latents, latents)
        else:  # As rows for `sparse_mla`, whose first channels are the value.
            k, v = self._expanded(latents)
            mix = partial(self._mix_by_head, torch.cat([v, k], -1).unbind(1))
        attend = partial(self._attend, flat, rotary, pick, mix, False)
        return joined([attend(tokens) for tokens in _chunks(0, count, span)])

    def _store(self, x: Tensor, rotary: Rotary, cache: LatentCacheStep) -> list[Tensor]:
        """Returns the pools of latents, of the indexer's keys, and in FP8 of their scales."""
        layer, latents = self.layer_idx, self._latents(x, rotary)
        with torch.no_grad():
            keys = self.indexer.keys(x, rotary)
        pools, rows = [cache.latents[layer], cache._index_keys[layer]], [latents, keys]
        if cache._fp8:
            codes, scales = quantized(keys)
            pools.append(cache._index_scales[layer])
            rows = [pack_mla_cache(latents), codes.view(torch.uint8)]
            rows.append(scales[:, None].view(torch.uint8))
        return [cache._store(pool, new) for pool, new in zip(pools, rows, strict=True)]

    def _attend_to_cache(
        self, x: Tensor, rotary: Rotary, pools: list[Tensor], cache: LatentCacheStep
    ) -> Tensor:
        rows, keys, scales = pools[0].flatten(0, 1), pools[1], pools[2] if cache._fp8 else None
        absorbs = self._can_absorb()
        mix = partial(self._mix_latents if absorbs else self._mix_picked, rows)
        outs = []
        for run in cache._groups():
            if run.each:
                pick, columns = self._picker(keys, scales, cache, run)
                attend = partial(self._attend, x, rotary, pick, mix, cache._fp8)
                most = None if absorbs else _CHUNK_EXPANDED_ROWS // min(self.index_topk, columns)
                chunks = _chunks(run.token, run.batch * run.each, columns, most)
                outs += [attend(tokens) for tokens in chunks]
        return joined(outs)

    def _picker(
        self, keys: Tensor, scales: Tensor | None, cache: LatentCacheStep, run: Run
    ) -> tuple[_Pick, int]:
        """How a run's tokens pick their slots, and the most columns that they score."""
        page, length = keys.shape[1], run.prefilled_length
        tables = cache._places.block_table.narrow(0, run.sequence, run.batch)
        if length is None:
            tables = tables[:, None].expand(-1, run.each, -1).flatten(0, 1)
        else:  # Many queries share these keys, which the dense kernel reads once for all of them.
            tables = tables.expand(run.each, -1)
            keys = cache._gather(keys, run, 0, length)[0]
            scales = None if scales is None else cache._gather(scales, run, 0, length)[0]
        if scales is not None:
            keys, scales = keys.view(FP8), scales.view(torch.float32)[..., 0]
        columns = length or tables.shape[1] * page

        def pick(tokens: slice, q: Tensor, weights: Tensor) -> Tensor:
            end = cache._places.seen[tokens]
            table = tables[tokens.start - run.token : tokens.stop - run.token]
            # No token of a chunk sees the keys of a later one.
            seen = slice(length and length - run.each + tokens.stop - run.token)
            scores = index_scores(
                q,
                keys[seen],
                weights,
                torch.zeros_like(end),
                end,
                k_scale=None if scales is None else scales[seen],
                block_table=table if length is None else None,
            )
            k = min(self.index_topk, columns)
            return topk_indices(scores, k, block_table=table, page_size=page)

        return pick, columns

    def _attend(
        self, x: Tensor, rotary: Rotary, pick: _Pick, mix: _Mix, fp8: bool, tokens: slice
    ) -> Tensor:
        x, rotary = x[tokens], (rotary[0][tokens], rotary[1][tokens])
        compressed = self._compressed_queries(x)
        with torch.no_grad():
            indices = self.indexer(x, compressed, rotary, fp8, partial(pick, tokens))
        result: Tensor = self.o_proj(mix(*self._queries(compressed, rotary), indices).flatten(1))
        return result

    def _mix_latents(self, rows: Tensor, content: Tensor, place: Tensor, indices: Tensor) -> Tensor:
        q, rows = self._absorbed(content, place), self._for_heads(rows, content.shape[1])
        return self._values(sparse_mla(q, rows, indices, scale=self.scale, v_dim=self.kv_lora_rank))

    def _mix_by_head(
        self, rows: tuple[Tensor, ...], content: Tensor, place: Tensor, indices: Tensor
    ) -> Tensor:
        """Over each head's own rows, a value and then a key, so that no pick is copied."""
        check_same_heads(content.shape[1], len(rows))
        q = torch.cat([content.new_zeros(*content.shape[:2], self.v_head_dim), content, place], -1)
        attend = partial(sparse_mla, indices=indices, scale=self.scale, v_dim=self.v_head_dim)
        return torch.cat([attend(*head) for head in zip(q.split(1, 1), rows, strict=True)], 1)

    def _mix_picked(self, rows: Tensor, content: Tensor, place: Tensor, indices: Tensor) -> Tensor:
        """Expands only the picked rows of a pool."""
        indices = indices.sort(descending=True).values  # Unused places, which hold -1, go last.
        valid, picked = indices >= 0, rows[indices]
        if picked.dtype == torch.uint8:
            picked = unpacked(picked, content.dtype)
        q, picked = torch.cat([content, place], -1)[:, None], picked.where(valid[..., None], 0)
        return self._over_rows(q, picked, kv_len=valid.sum(1, dtype=torch.int32))[0][:, 0]


def _chunks(first: int, count: int, columns: int, most: int | None = None) -> list[slice]:
    end, most = first + count, _CHUNK_TOKENS if most is None else min(most, _CHUNK_TOKENS)
    if count <= most and count * columns <= _CHUNK_SCORES:
        return [slice(first, end)]  # With no loop, a compiled graph serves any count.
    size = max(min(most, _CHUNK_SCORES // columns), 1)
    return [slice(start, min(start + size, end)) for start in range(first, end, size)]
