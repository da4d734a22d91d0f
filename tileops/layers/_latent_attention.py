"""DeepSeek's multi-head latent attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from tileops.functional import attention, gemm, merge_attention, mla_decode, rope
from tileops.layers._handles import ModuleWithHandle
from tileops.layers._latent_cache import LatentCacheStep
from tileops.layers._linear import Linear
from tileops.layers._norm import RMSNorm
from tileops.layers._plain import forwards_of, is_plain
from tileops.layers._rotary import Rotary, check_rotary, check_theta, rotary_tables
from tileops.layers._sequences import Sequences
from tileops.layers._sizes import check_multiples, check_sizes
from tileops.layers._split import check_same_heads, is_only_split, matrix_of_heads, shared_by_heads
from tileops.layers._step import Run
from tileops.layers._uncompiled import attend_to_cache
from tileops_core.checks import check_count, check_flag, check_number
from tileops_core.specs.attention.rules import check_head_size

# Expanded, a cached row is 128 times as large for DeepSeek-V3, so a long past goes in pieces.
_EXPANDED_ROWS = 16384
_NORM_EPS = 1e-6
_LINEARS = forwards_of(Linear, nn.Linear)


class MultiHeadLatentAttention(ModuleWithHandle):
    """Causal attention whose keys and values all come from one narrow row for each token.

    It takes the state dict of `DeepseekV3Attention`. Sizes have the names of that model's
    configuration, and its values as defaults.

    Args:
        q_lora_rank: None for a plain `q_proj`.
        bias: as `attention_bias` there.
        scale: `(qk_nope_head_dim + qk_rope_head_dim) ** -0.5` by default. With YaRN, pass the
            Hugging Face module's `scaling` here and its tables to each call.
        rope_interleave: pair neighbouring rotary channels, and not the two halves.
        layer_idx: the layer of a `PagedLatentCache` that this one uses. No two may share one.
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
        if cache is None:
            return self._forward(x, None, rotary, sequences)
        if not isinstance(cache, LatentCacheStep):
            raise TypeError(
                f"cache must be what PagedLatentCache.append returns, got {type(cache).__name__}"
            )
        layer = self.layer_idx
        return cache._visit(layer, self._handle, self._forward, x, cache, rotary, sequences)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, scale={self.scale:.4g}, rope_theta={self.rope_theta}"

    def _forward(
        self, x: Tensor, cache: LatentCacheStep | None, rotary: Rotary | None, sequences: Sequences
    ) -> Tensor:
        sequences.check(x, self.hidden_size, cache)
        if cache is not None:
            cache._check(x.numel() // self.hidden_size, self.kv_lora_rank + self.qk_rope_head_dim)
            cache._check_rows(x)
            self._check_contents(cache)
        if rotary is None:
            positions = sequences.positions(x, cache)
            rotary = rotary_tables(positions, self.qk_rope_head_dim, self.rope_theta, x.dtype)
        check_rotary(rotary)
        cos, sin = (self._for_each_token(table, x) for table in rotary)
        if cache is None:
            return self._without_cache(x, (cos, sin), sequences).view(x.shape)
        if x.numel() == 0:
            return torch.empty_like(x)
        flat = x.flatten(0, -2)
        pools = self._store(flat, (cos, sin), cache)
        if is_compiling() and not (cache._only_decodes and self._can_absorb()):
            return attend_to_cache(self, flat, (cos, sin), pools, cache).view(x.shape)
        return self._attend_to_cache(flat, (cos, sin), pools, cache).view(x.shape)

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
        check_same_heads(q.shape[-2], k.shape[-2])
        out = sequences.attend(q, k, v, causal=True, scale=self.scale)
        result: Tensor = self.o_proj(out.flatten(-2))
        return result

    def _store(self, x: Tensor, rotary: Rotary, cache: LatentCacheStep) -> list[Tensor]:
        """Returns the pools to read from."""
        return [cache._store(cache.latents[self.layer_idx], self._latents(x, rotary))]

    def _attend_to_cache(
        self, x: Tensor, rotary: Rotary, pools: list[Tensor], cache: LatentCacheStep
    ) -> Tensor:
        (pool,), places = pools, cache._places
        queries = self._queries(self._compressed_queries(x), rotary)
        outs = []
        for run in cache._groups():
            content, place = (q.narrow(0, run.token, run.batch * run.each) for q in queries)
            if run.prefilled_length is not None:
                outs.append(self._prefill(torch.cat([content, place], -1), pool, cache, run))
            elif run.each and not self._can_absorb():
                outs.append(self._decode(torch.cat([content, place], -1), pool, cache, run))
            elif run.each:
                out = mla_decode(
                    self._absorbed(content, place).unflatten(0, (run.batch, run.each)),
                    pool,
                    places.kv_len.narrow(0, run.sequence, run.batch),
                    places.block_table.narrow(0, run.sequence, run.batch),
                    scale=self.scale,
                    v_dim=self.kv_lora_rank,
                )
                outs.append(self._values(out.flatten(0, 1)))
        result: Tensor = self.o_proj(joined(outs).flatten(1))
        return result

    def _prefill(self, q: Tensor, pool: Tensor, cache: LatentCacheStep, run: Run) -> Tensor:
        def over(first: int, end: int, causal: bool) -> tuple[Tensor, Tensor]:
            return self._over_rows(q[None], cache._gather(pool, run, first, end), causal=causal)

        assert run.prefilled_length is not None
        past = max(run.prefilled_length - max(run.each, _EXPANDED_ROWS), 0)
        result = over(past, run.prefilled_length, causal=True)
        for first in range(0, past, _EXPANDED_ROWS):
            result = merge_attention(
                *result, *over(first, min(first + _EXPANDED_ROWS, past), False)
            )
        return result[0][0]

    def _decode(self, q: Tensor, pool: Tensor, cache: LatentCacheStep, run: Run) -> Tensor:
        """By expanding the cached rows. It reads no length on the host, so it can be captured."""
        places, q = cache._places, q.unflatten(0, (run.batch, run.each))
        slots = places.slots.narrow(0, run.token, run.batch * run.each).view(run.batch, run.each)
        new = pool.flatten(0, 1)[slots].where(slots[..., None] >= 0, 0)
        result = self._over_rows(q, new, causal=True)
        past = places.kv_len.narrow(0, run.sequence, run.batch) - run.each
        room, size = (
            places.block_table.shape[1] * pool.shape[1],
            max(_EXPANDED_ROWS // run.batch, 1),
        )
        for first in range(0, room, size):
            rows = cache._gather(pool, run, first, min(first + size, room))
            kv_len = (past - first).clamp(0, rows.shape[1])
            result = merge_attention(*result, *self._over_rows(q, rows, kv_len=kv_len))
        return result[0].flatten(0, 1)

    def _over_rows(self, q: Tensor, latents: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        """The output and lse of `q [B, S, head, channel]` over `latents [B, row, width]`."""
        k, v = (t.unflatten(0, latents.shape[:2]) for t in self._expanded(latents.flatten(0, 1)))
        check_same_heads(q.shape[2], k.shape[2])
        out, lse = attention(q, k, v, scale=self.scale, return_lse=True, **options)
        return out, lse

    def _compressed_queries(self, x: Tensor) -> Tensor:
        return x if self.q_lora_rank is None else self.q_a_layernorm(self.q_a_proj(x))

    def _queries(self, compressed: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        """Each head's channels for content, and its rotated ones for place."""
        projection = self.q_proj if self.q_lora_rank is None else self.q_b_proj
        sizes = [self.qk_nope_head_dim, self.qk_rope_head_dim]
        content, place = self._in_heads(projection(compressed), sum(sizes)).split(sizes, -1)
        return content, rope(place, *rotary, interleaved=self.rope_interleave)

    def _latents(self, x: Tensor, rotary: Rotary) -> Tensor:
        sizes = [self.kv_lora_rank, self.qk_rope_head_dim]
        content, place = self.kv_a_proj_with_mqa(x).split(sizes, -1)
        place = rope(place[:, None], *rotary, interleaved=self.rope_interleave)[:, 0]
        return torch.cat([self.kv_a_layernorm(content), place], -1)

    def _expanded(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Every head's keys and values: fewer operations for each pair, when queries are many."""
        content, place = latents.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        sizes = [self.qk_nope_head_dim, self.v_head_dim]
        k, v = self._in_heads(self.kv_b_proj(content), sum(sizes)).split(sizes, -1)
        place = self._for_heads(place, k.shape[1])
        return torch.cat([k, place[:, None].expand(-1, k.shape[1], -1)], -1), v

    def _in_heads(self, x: Tensor, width: int) -> Tensor:
        """Under tensor parallelism, a projection gives only some of them."""
        if x.shape[1] % width:
            raise ValueError(
                f"a projection gave {x.shape[1]} channels, which are no whole heads of {width}; "
                f"split it between a number of ranks that divides num_heads, {self.num_heads}"
            )
        return x.unflatten(1, (x.shape[1] // width, width))

    def _for_heads(self, rows: Tensor, heads: int) -> Tensor:
        """For rows that reach so many heads without going through `kv_b_proj`."""
        return rows if heads == self.num_heads else shared_by_heads(rows, self.kv_b_proj)

    def _can_absorb(self) -> bool:
        """Whether `kv_b_proj` is only a matrix. If not, it must be called on the rows."""
        up = self.kv_b_proj
        return (is_plain(up, _LINEARS) or is_only_split(up, _LINEARS)) and up.bias is None

    def _absorbed(self, content: Tensor, place: Tensor) -> Tensor:
        """Queries that score the latents themselves, as `q·(Wc) = (Wᵀq)·c`."""
        up = self._up_projections(content.shape[1])[:, : self.qk_nope_head_dim]
        absorbed = gemm(content.transpose(0, 1), up, trans_b=False)
        return torch.cat([absorbed.transpose(0, 1), place], -1)

    def _values(self, mixed_latents: Tensor) -> Tensor:
        up = self._up_projections(mixed_latents.shape[1])[:, self.qk_nope_head_dim :]
        return gemm(mixed_latents.transpose(0, 1), up).transpose(0, 1)

    def _up_projections(self, heads: int) -> Tensor:
        width = self.qk_nope_head_dim + self.v_head_dim
        return matrix_of_heads(self.kv_b_proj.weight, heads, width)


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
