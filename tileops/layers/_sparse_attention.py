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
from tileops.layers._pages import Run
from tileops.layers._rotary import Rotary
from tileops.layers._sequences import Sequences
from tileops.layers._sizes import check_multiples, check_sizes
from tileops_core.checks import FP8
from tileops_core.specs.latent.packing import LATENT, quantized

# Queries go in chunks, so that scratch memory stays near 2 GiB however long the sequence is.
_CHUNK_TOKENS = 4096
_CHUNK_SCORES = 1 << 28

_Pick = Callable[[slice, Tensor, Tensor], Tensor]
"""From some tokens, and the indexer's queries and weights for them, to rows of the latents."""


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
            bounds = (start[tokens] - first, (end[tokens] - first).clamp_min(0))
            scores = index_scores(q, keys[first : tokens.stop], weights, *bounds)
            picked = topk_indices(scores, max(min(self.index_topk, span), 1))
            return (picked + first).where(picked >= 0, -1)

        attend = partial(self._attend, flat, rotary, self._latents(flat, rotary), pick)
        return joined([attend(tokens) for tokens in _chunks(0, count, span)])

    def _with_cache(self, x: Tensor, rotary: Rotary, cache: LatentCacheStep) -> Tensor:
        latents = self._latents(x, rotary)
        pool = cache._store(
            cache.latents[self.layer_idx], pack_mla_cache(latents) if cache._fp8 else latents
        )
        with torch.no_grad():
            keys, scales = self._store_keys(self.indexer.keys(x, rotary), cache)
        outs = []
        for run in cache._runs:
            if run.each:
                pick, columns = self._picker(keys, scales, cache, run)
                attend = partial(self._attend, x, rotary, pool.flatten(0, 1), pick)
                outs += [
                    attend(tokens) for tokens in _chunks(run.token, run.batch * run.each, columns)
                ]
        return joined(outs)

    def _store_keys(self, new: Tensor, cache: LatentCacheStep) -> tuple[Tensor, Tensor | None]:
        """Returns the pools of keys and of their scales."""
        if not cache._fp8:
            return cache._store(cache._index_keys[self.layer_idx], new), None
        codes, scales = quantized(new)
        return (
            cache._store(cache._index_keys[self.layer_idx], codes.view(torch.uint8)),
            cache._store(cache._index_scales[self.layer_idx], scales[:, None].view(torch.uint8)),
        )

    def _picker(
        self, keys: Tensor, scales: Tensor | None, cache: LatentCacheStep, run: Run
    ) -> tuple[_Pick, int]:
        """How a run's tokens pick their slots, and the most columns that they score."""
        page, length = keys.shape[1], run.prefilled_length
        tables = cache.block_table.narrow(0, run.sequence, run.batch)
        if length is None:
            tables = tables[:, None].expand(-1, run.each, -1).flatten(0, 1)
        else:  # Many queries share these keys, which the dense kernel reads once for all of them.
            tables = tables.expand(run.each, -1)
            keys = cache._gather(keys, run, 0, length)
            scales = None if scales is None else cache._gather(scales, run, 0, length)
        if scales is not None:
            keys, scales = keys.view(FP8), scales.view(torch.float32)[..., 0]
        columns = length or tables.shape[1] * page

        def pick(tokens: slice, q: Tensor, weights: Tensor) -> Tensor:
            end = cache.positions[tokens] + 1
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
        self, x: Tensor, rotary: Rotary, rows: Tensor, pick: _Pick, tokens: slice
    ) -> Tensor:
        x, rotary = x[tokens], (rotary[0][tokens], rotary[1][tokens])
        compressed = self._compressed_queries(x)
        with torch.no_grad():
            fp8 = rows.dtype == torch.uint8
            indices = pick(tokens, *self.indexer.queries(x, compressed, rotary, fp8))
        q = self._absorbed(*self._queries(compressed, rotary))
        out = sparse_mla(q, rows, indices, scale=self.scale, v_dim=self.kv_lora_rank)
        result: Tensor = self.o_proj(self._values(out).flatten(1))
        return result


def _chunks(first: int, count: int, columns: int) -> list[slice]:
    end = first + count
    if count <= _CHUNK_TOKENS and count * columns <= _CHUNK_SCORES:
        return [slice(first, end)]  # With no loop, a compiled graph serves any count.
    size = max(min(_CHUNK_TOKENS, _CHUNK_SCORES // columns), 1)
    return [slice(start, min(start + size, end)) for start in range(first, end, size)]
