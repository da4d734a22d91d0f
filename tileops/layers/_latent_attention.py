"""DeepSeek's multi-head latent attention."""

from functools import partial

import torch
from torch import Tensor, nn

from tileops.functional import attention, gemm, merge_attention, mla_decode, rope
from tileops.layers._latent_cache import LatentCacheStep
from tileops.layers._linear import Linear
from tileops.layers._norm import RMSNorm
from tileops.layers._pages import Run
from tileops.layers._rotary import Rotary, check_theta, rotary_tables
from tileops.layers._sequences import Sequences
from tileops.layers._sizes import check_multiples, check_sizes
from tileops_core.checks import check_count, check_flag, check_number
from tileops_core.specs.attention.rules import check_head_size

# Expanded, a cached row is 128 times as large for DeepSeek-V3, so a long past goes in pieces.
_EXPANDED_ROWS = 16384
_NORM_EPS = 1e-6


class MultiHeadLatentAttention(nn.Module):
    """Causal attention whose keys and values all come from one narrow row for each token.

    It takes the state dict of `DeepseekV3Attention`. Sizes have the names of that model's
    configuration, and its values as defaults.

    Args:
        q_lora_rank: None for a plain `q_proj`.
        bias: as `attention_bias` there.
        scale: `(qk_nope_head_dim + qk_rope_head_dim) ** -0.5` by default. With YaRN, pass the
            Hugging Face module's `scaling` here and its tables to each call.
        rope_interleave: pair neighbouring rotary channels, and not the two halves.
        layer_idx: the layer of a `PagedLatentCache` that this one uses.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        q_lora_rank: int | None = 1536,
        kv_lora_rank: int = 512,
        qk_nope_head_dim: int = 128,
        qk_rope_head_dim: int = 64,
        v_head_dim: int = 128,
        bias: bool = False,
        scale: float | None = None,
        rope_theta: float = 10000.0,
        rope_interleave: bool = True,
        layer_idx: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, num_heads=num_heads)
        check_multiples(8, kv_lora_rank=kv_lora_rank, qk_nope_head_dim=qk_nope_head_dim)
        check_multiples(8, qk_rope_head_dim=qk_rope_head_dim, v_head_dim=v_head_dim)
        head_dim = qk_nope_head_dim + qk_rope_head_dim
        check_head_size("the query", head_dim)
        check_head_size("the value", v_head_dim)
        check_count("layer_idx", layer_idx)
        check_flag("rope_interleave", rope_interleave)
        check_theta(rope_theta)
        self.scale = head_dim**-0.5 if scale is None else scale
        check_number("scale", self.scale)
        self.hidden_size, self.num_heads, self.layer_idx = hidden_size, num_heads, layer_idx
        self.q_lora_rank, self.kv_lora_rank, self.v_head_dim = q_lora_rank, kv_lora_rank, v_head_dim
        self.qk_nope_head_dim, self.qk_rope_head_dim = qk_nope_head_dim, qk_rope_head_dim
        self.rope_theta, self.rope_interleave = rope_theta, rope_interleave

        linear = partial(Linear, bias=False, device=device, dtype=dtype)
        norm = partial(RMSNorm, eps=_NORM_EPS, device=device, dtype=dtype)
        if q_lora_rank is None:
            self.q_proj = linear(hidden_size, num_heads * head_dim)
        else:
            check_sizes(q_lora_rank=q_lora_rank)
            self.q_a_proj = linear(hidden_size, q_lora_rank, bias=bias)
            self.q_a_layernorm = norm(q_lora_rank)
            self.q_b_proj = linear(q_lora_rank, num_heads * head_dim)
        self.kv_a_proj_with_mqa = linear(hidden_size, kv_lora_rank + qk_rope_head_dim, bias=bias)
        self.kv_a_layernorm = norm(kv_lora_rank)
        self.kv_b_proj = linear(kv_lora_rank, num_heads * (qk_nope_head_dim + v_head_dim))
        self.o_proj = linear(num_heads * v_head_dim, hidden_size, bias=bias)

    def forward(
        self,
        x: Tensor,
        cache: LatentCacheStep | None = None,
        *,
        rotary: tuple[Tensor, Tensor] | None = None,
        kv_start: Tensor | None = None,
        kv_len: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """As `GroupedQueryAttention.forward`, with a step from `PagedLatentCache.append`.

        The tables in `rotary` are `[..., qk_rope_head_dim / 2]`.
        """
        sequences = Sequences(kv_start, kv_len, cu_seqlens)
        sequences.check(x, self.hidden_size, cache)
        if cache is not None:
            self._check_cache(cache, x.numel() // self.hidden_size)
        if rotary is None:
            positions = sequences.positions(x, cache)
            rotary = rotary_tables(positions, self.qk_rope_head_dim, self.rope_theta, x.dtype)
        cos, sin = (self._for_each_token(table, x) for table in rotary)
        if cache is None:
            return self._without_cache(x, (cos, sin), sequences).view(x.shape)
        if x.numel() == 0:
            return torch.empty_like(x)
        return self._with_cache(x.flatten(0, -2), (cos, sin), cache).view(x.shape)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, scale={self.scale:.4g}, rope_theta={self.rope_theta}"

    def _check_cache(self, cache: LatentCacheStep, tokens: int) -> None:
        if not isinstance(cache, LatentCacheStep):
            raise TypeError(
                f"cache must be what PagedLatentCache.append returns, got {type(cache).__name__}"
            )
        cache._check(self.layer_idx, tokens, self.kv_lora_rank + self.qk_rope_head_dim)
        self._check_contents(cache)

    def _check_contents(self, cache: LatentCacheStep) -> None:
        if cache._fp8:
            raise ValueError("only DeepSeekSparseAttention reads an fp8 cache; pass fp8=False")

    def _for_each_token(self, table: Tensor, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.qk_rope_head_dim // 2)
        leading = zip(reversed(table.shape[:-1]), reversed(shape[:-1]), strict=False)
        fits = 0 < table.dim() <= len(shape) and all(own in (1, size) for own, size in leading)
        if not fits or table.shape[-1] != shape[-1]:
            raise ValueError(
                f"rotary's tables must broadcast to {list(shape)} (x's tokens, and half of "
                f"qk_rope_head_dim), got shape {list(table.shape)}"
            )
        return table.expand(shape).flatten(0, -2)

    def _without_cache(self, x: Tensor, rotary: Rotary, sequences: Sequences) -> Tensor:
        flat = x.flatten(0, -2)
        q = torch.cat(self._queries(self._compressed_queries(flat), rotary), -1)
        k, v = self._expanded(self._latents(flat, rotary))
        q, k, v = (t.unflatten(0, x.shape[:-1]) for t in (q, k, v))
        out = sequences.attend(q, k, v, causal=True, scale=self.scale)
        result: Tensor = self.o_proj(out.flatten(-2))
        return result

    def _with_cache(self, x: Tensor, rotary: Rotary, cache: LatentCacheStep) -> Tensor:
        pool = cache._store(cache.latents[self.layer_idx], self._latents(x, rotary))
        queries = self._queries(self._compressed_queries(x), rotary)
        outs = []
        for run in cache._runs:
            content, place = (q.narrow(0, run.token, run.batch * run.each) for q in queries)
            if run.prefilled_length is not None:
                outs.append(self._prefill(torch.cat([content, place], -1), pool, cache, run))
            elif run.each:
                out = mla_decode(
                    self._absorbed(content, place).unflatten(0, (run.batch, run.each)),
                    pool,
                    cache.kv_len.narrow(0, run.sequence, run.batch),
                    cache.block_table.narrow(0, run.sequence, run.batch),
                    scale=self.scale,
                    v_dim=self.kv_lora_rank,
                )
                outs.append(self._values(out.flatten(0, 1)))
        result: Tensor = self.o_proj(joined(outs).flatten(1))
        return result

    def _prefill(self, q: Tensor, pool: Tensor, cache: LatentCacheStep, run: Run) -> Tensor:
        def over(first: int, end: int, causal: bool) -> tuple[Tensor, Tensor]:
            k, v = self._expanded(cache._gather(pool, run, first, end))
            out, lse = attention(
                q[None], k[None], v[None], causal=causal, scale=self.scale, return_lse=True
            )
            return out, lse

        assert run.prefilled_length is not None
        past = max(run.prefilled_length - max(run.each, _EXPANDED_ROWS), 0)
        result = over(past, run.prefilled_length, causal=True)
        for first in range(0, past, _EXPANDED_ROWS):
            result = merge_attention(
                *result, *over(first, min(first + _EXPANDED_ROWS, past), False)
            )
        return result[0][0]

    def _compressed_queries(self, x: Tensor) -> Tensor:
        return x if self.q_lora_rank is None else self.q_a_layernorm(self.q_a_proj(x))

    def _queries(self, compressed: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Each head's channels for content, and its rotated ones for place."""
        projection = self.q_proj if self.q_lora_rank is None else self.q_b_proj
        sizes = [self.qk_nope_head_dim, self.qk_rope_head_dim]
        content, place = projection(compressed).unflatten(1, (self.num_heads, -1)).split(sizes, -1)
        return content, rope(place, *rotary, interleaved=self.rope_interleave)

    def _latents(self, x: Tensor, rotary: Rotary) -> Tensor:
        sizes = [self.kv_lora_rank, self.qk_rope_head_dim]
        content, place = self.kv_a_proj_with_mqa(x).split(sizes, -1)
        place = rope(place[:, None], *rotary, interleaved=self.rope_interleave)[:, 0]
        return torch.cat([self.kv_a_layernorm(content), place], -1)

    def _expanded(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Every head's keys and values: fewer operations for each pair, when queries are many."""
        content, place = latents.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        both = self.kv_b_proj(content).unflatten(1, (self.num_heads, -1))
        k, v = both.split([self.qk_nope_head_dim, self.v_head_dim], -1)
        return torch.cat([k, place[:, None].expand(-1, self.num_heads, -1)], -1), v

    def _absorbed(self, content: Tensor, place: Tensor) -> Tensor:
        """Queries that score the latents themselves, as `q·(Wc) = (Wᵀq)·c`."""
        up = self._up_projections()[:, : self.qk_nope_head_dim]
        absorbed = gemm(content.transpose(0, 1), up, trans_b=False)
        return torch.cat([absorbed.transpose(0, 1), place], -1)

    def _values(self, mixed_latents: Tensor) -> Tensor:
        up = self._up_projections()[:, self.qk_nope_head_dim :]
        return gemm(mixed_latents.transpose(0, 1), up).transpose(0, 1)

    def _up_projections(self) -> Tensor:
        return self.kv_b_proj.weight.view(self.num_heads, -1, self.kv_lora_rank)


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
