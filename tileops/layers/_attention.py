"""Self-attention layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.functional import rope
from tileops.functional._fused import rope_qk
from tileops.layers import _fused
from tileops.layers._handles import ModuleWithHandle
from tileops.layers._kv_cache import CacheStep
from tileops.layers._linear import Linear
from tileops.layers._plain import is_plain_tensor
from tileops.layers._rotary import Rotary, check_rotary, check_theta, rotary_tables
from tileops.layers._sequences import Sequences
from tileops.layers._sizes import check_sizes
from tileops_core.checks import check_count
from tileops_core.sharding import is_dtensor
from tileops_core.specs.attention.rules import check_head_size, check_options


class GroupedQueryAttention(ModuleWithHandle):
    """Self-attention with rotary embedding, which takes the state dict of `LlamaAttention`.

    Args:
        num_kv_heads: divides `num_heads`.
        head_dim: `hidden_size // num_heads` by default; a multiple of 8 up to 512.
        bias: give all four projections a bias.
        causal, scale, window, softcap: as in `tileops.functional.attention`.
        rope_theta: the base of the rotary frequencies, or None for no rotary embedding.
        layer_idx: the layer of a `PagedKVCache` that this one uses. No two may share one.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        *,
        head_dim: int | None = None,
        bias: bool = False,
        causal: bool = True,
        scale: float | None = None,
        window: Sequence[int] | None = None,
        softcap: float | None = None,
        rope_theta: float | None = 10000.0,
        layer_idx: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, num_heads=num_heads, num_kv_heads=num_kv_heads)
        if num_heads % num_kv_heads:
            raise ValueError(
                f"num_heads must be a multiple of num_kv_heads, got {num_heads} and {num_kv_heads}"
            )
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(
                f"without head_dim, hidden_size must be a multiple of num_heads, "
                f"got {hidden_size} and {num_heads}"
            )
        head_dim = hidden_size // num_heads if head_dim is None else head_dim
        check_sizes(head_dim=head_dim)
        check_head_size("the", head_dim)
        check_count("layer_idx", layer_idx)
        check_options(causal, scale, window, softcap, deterministic=False)
        if rope_theta is not None:
            check_theta(rope_theta)
        self.hidden_size, self.head_dim, self.layer_idx = hidden_size, head_dim, layer_idx
        self.num_heads, self.num_kv_heads, self.rope_theta = num_heads, num_kv_heads, rope_theta
        self._options: dict[str, Any] = {
            "causal": causal,
            "scale": scale,
            "window": window,
            "softcap": softcap,
        }
        linear = partial(Linear, bias=bias, device=device, dtype=dtype)
        self.q_proj = linear(hidden_size, num_heads * head_dim)
        self.k_proj = linear(hidden_size, num_kv_heads * head_dim)
        self.v_proj = linear(hidden_size, num_kv_heads * head_dim)
        self.o_proj = linear(num_heads * head_dim, hidden_size)

    def forward(
        self,
        x: Tensor,
        cache: CacheStep | None = None,
        *,
        rotary: tuple[Tensor, Tensor] | None = None,
        kv_start: Tensor | None = None,
        kv_len: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """The result has `x`'s shape. It is differentiable unless there is a `cache`.

        Args:
            x: `[B, S, hidden_size]`; with `cache` or `cu_seqlens`, also `[T, hidden_size]`.
            cache: what `PagedKVCache.append` returned for the tokens of `x`.
            rotary: `(cos, sin)` for `tileops.functional.rope`, in place of the layer's own.
            kv_start, kv_len: `[B]`; row `b`'s tokens are `kv_start[b]` up to `kv_len[b]`, and the
                rest are padding.
            cu_seqlens: the boundaries of sequences packed into the tokens of `x`.
            residual: added to the result, inside the last product.
        """
        sequences = Sequences(kv_start, kv_len, cu_seqlens)
        if cache is None:
            return self._forward(x, None, rotary, sequences, residual)
        if not isinstance(cache, CacheStep):
            raise TypeError(
                f"cache must be what PagedKVCache.append returns, got {type(cache).__name__}"
            )
        arguments = (x, cache, rotary, sequences, residual)
        return cache._visit(self.layer_idx, self._handle, self._forward, *arguments)

    def _forward(
        self,
        x: Tensor,
        cache: CacheStep | None,
        rotary: Rotary | None,
        sequences: Sequences,
        residual: Tensor | None,
    ) -> Tensor:
        sequences.check(x, self.hidden_size, cache)
        if rotary is not None:
            check_rotary(rotary)
        # Sharded projections give fewer heads, and may gather more tokens than `x` has.
        sharded = is_dtensor(getattr(self.k_proj, "weight", None))
        sharded = sharded or getattr(self.k_proj, "mesh", None) is not None
        if cache is not None and not sharded:
            self._check_cache(cache, x, self.num_kv_heads)
        q, k, v = _fused.project(x, (self.q_proj, self.k_proj, self.v_proj))
        self._check_widths(q.shape[-1], k.shape[-1], v.shape[-1])
        if cache is not None and sharded:
            self._check_cache(cache, k, k.shape[-1] // self.head_dim)
        if rotary is None and self.rope_theta is not None:
            form = (self.head_dim, self.rope_theta, q.dtype)
            if cache is None:
                rotary = rotary_tables(sequences.positions(q, None), *form)
            else:
                cos, sin = cache._rotary_tables(*form)
                rows = (*q.shape[:-1], cos.shape[-1])
                rotary = (cos, sin) if q.dim() == 2 else (cos.view(rows), sin.view(rows))
        shape = q.shape
        q, k, v = (projected.unflatten(-1, (-1, self.head_dim)) for projected in (q, k, v))
        if cache is None:
            q, k = _rotated(q, k, rotary)
            out = sequences.attend(q, k, v, **self._options)
        else:
            if rotary is not None and cache._can_rotate(k, v, rotary):
                q, turn = rope(q, *rotary), [t.flatten(0, -2) for t in rotary]
            else:
                (q, k), turn = _rotated(q, k, rotary), None
            q, k, v = q.flatten(0, -3), k.flatten(0, -3), v.flatten(0, -3)
            out = cache._attend(self.layer_idx, q, k, v, rotary=turn, **self._options)
        return _fused.project_and_add(self.o_proj, out.view(shape), residual)

    def _check_cache(self, cache: CacheStep, tokens: Tensor, kv_heads: int) -> None:
        shape = (tokens.numel() // tokens.shape[-1], kv_heads, self.head_dim)
        cache._check(self.layer_idx, shape, shape)
        cache._check_rows(tokens)

    def _check_widths(self, q: int, k: int, v: int) -> None:
        if k % self.head_dim or v != k or q * self.num_kv_heads != k * self.num_heads:
            raise ValueError(
                f"q_proj, k_proj and v_proj gave {q}, {k} and {v} channels, which is not an equal "
                "share of their heads; shard all three, over a number of ranks that divides "
                f"num_kv_heads ({self.num_kv_heads})"
            )

    def extra_repr(self) -> str:
        sizes = {"num_heads": self.num_heads, "num_kv_heads": self.num_kv_heads}
        shown = {**sizes, "rope_theta": self.rope_theta, **self._options}
        return ", ".join(f"{name}={value}" for name, value in shown.items() if value is not None)


def _rotated(q: Tensor, k: Tensor, rotary: Rotary | None) -> Sequence[Tensor]:
    if rotary is None:
        return q, k
    if all(map(is_plain_tensor, (q, k, *rotary))) and not any(t.requires_grad for t in rotary):
        return rope_qk(q, k, *rotary)
    return rope(q, *rotary), rope(k, *rotary)


class MultiHeadAttention(GroupedQueryAttention):
    """`GroupedQueryAttention`, with its options, where each query head has its own key head."""

    def __init__(self, hidden_size: int, num_heads: int, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, num_heads, **options)
