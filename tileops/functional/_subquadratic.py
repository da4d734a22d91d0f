"""Attention whose cost grows more slowly than the square of the length."""

from typing import Any

from torch import Tensor

from tileops.functional._op import _Op
from tileops_core.dispatch import OPERATORS

_LINEAR_ATTENTION = OPERATORS["linear_attention"]
_GATED_DELTA_RULE = OPERATORS["gated_delta_rule"]
_CAUSAL_CONV1D = OPERATORS["causal_conv1d"]
_BLOCK_SPARSE_ATTENTION = OPERATORS["block_sparse_attention"]


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    *,
    scale: float | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """Causal linear attention with a decay, as in RetNet and Mamba-2. Differentiable.

    Each head computes `S_t = exp(log_decay_t) * S_{t-1} + k_tᵀ v_t` and
    `out_t = scale * q_t S_t`. To continue a sequence, pass the returned state to the next call.

    Args:
        q, k: `[B, S, Hk, D]`. `D` and `Dv` are multiples of 8 up to 256.
        v: `[B, S, H, Dv]`. `H` is a multiple of `Hk`, and head `h` reads key head `h // (H / Hk)`.
        log_decay: `[B, S, H]`, in float32 or `q`'s dtype; None for no decay. It may be as steep
            as -inf, which forgets the state. At the first token, it also forgets a NaN in `state`.
        scale: `D ** -0.5` by default.
        state: float32 `[B, H, D, Dv]`, the state before the first token; None for zeros.
        cu_seqlens: `[N + 1]`, int32 or int64, rising from 0 to `S`: the edges of `N` sequences that
            lie end to end, and do not see each other. `B` is then 1, and a state has `N` rows.
        return_state: also return the state after the last token, in float32 (float64 if `q` is).

    Returns:
        `out [B, S, H, Dv]`, or `(out, state)`.
    """
    outputs = _LINEAR_ATTENTION((q, k, v, log_decay, state, cu_seqlens), (scale,))
    return outputs if return_state else outputs[0]


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    normalize_qk: bool = False,
    return_state: bool = False,
) -> Any:
    """Linear attention in which a token replaces what its key recalls. Differentiable.

    With `S' = exp(log_decay_t) * S_{t-1}`, each head computes
    `S_t = S' + beta_t * k_tᵀ (v_t - k_t S')` and `out_t = scale * q_t S_t`. The state may
    grow without bound where `beta * |k|²` exceeds 2, so normalise `k`. Kernels have no backward
    pass in float16.

    Args:
        log_decay: may also be `[B, S, H, D]`, which decays each row of the state by itself, as in
            Kimi's KDA. For more than one token, kernels then take bfloat16, and `D` up to 128.
        beta: `[B, S, H]`, in float32 or `q`'s dtype.
        normalize_qk: first divide `q` and `k` by `sqrt(Σ x² + 1e-6)`. The others are as in
            `linear_attention`.

    Returns:
        `out [B, S, H, Dv]`, or `(out, state)`.
    """
    outputs = _GATED_DELTA_RULE(
        (q, k, v, log_decay, beta, state, cu_seqlens), (scale, normalize_qk)
    )
    return outputs if return_state else outputs[0]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    dilation: int = 1,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """Convolve each channel with its own last few tokens, as before a recurrence. Differentiable.

    `out[t] = activation(bias + Σ_w weight[:, w] * x[t - (W - 1 - w) * dilation])`. To continue a
    sequence, pass the returned state to the next call.

    Args:
        x: `[B, S, C]`. Unless `C` is a multiple of 8, kernels work on a padded copy.
        weight: `[C, W]` with `W` up to 8, in `x`'s dtype or float32.
        bias: `[C]`, in `weight`'s dtype.
        activation: None or `"silu"`.
        state: `[B, (W - 1) * dilation, C]` in `x`'s dtype, the inputs before the first; None for
            zeros.
        cu_seqlens: `[N + 1]`, int32 or int64, rising from 0 to `S`: the edges of `N` sequences that
            lie end to end, and do not see each other. `B` is then 1, and a state has `N` rows.
        return_state: also return the state after the last token.

    Returns:
        `out [B, S, C]`, or `(out, state)`.
    """
    outputs = _CAUSAL_CONV1D((x, weight, bias, state, cu_seqlens), (activation, dilation))
    return outputs if return_state else outputs[0]


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_size: int,
    *,
    scale: float | None = None,
) -> Tensor:
    """Causal attention over each query's own blocks of keys, as in NSA. Not differentiable.

    Query `i` stands at `p = Sk - Sq + i`, and sees the keys `j <= p` of its blocks. A query with no
    key gives 0. Kernels are fastest when a multiple of 16 heads share a key head.

    Args:
        q: `[B, Sq, Hq, D]`. `D` and `Dv` are multiples of 8 up to 256.
        k, v: `[B, Sk, Hkv, D]` and `[B, Sk, Hkv, Dv]`. `Hq` is a multiple of `Hkv`.
        block_indices: `[B, Sq, Hkv, n]`, int32 or int64, in any order. -1, or any other index that
            names no block, is skipped. A repeated one counts each time.
        block_size: block `b` starts at key `b * block_size`.
        scale: `D ** -0.5` by default.

    Returns:
        `out [B, Sq, Hq, Dv]`.
    """
    return _BLOCK_SPARSE_ATTENTION((q, k, v, block_indices), (block_size, scale))[0]


class LinearAttentionOp(_Op):
    """`tileops.functional.linear_attention` with its options bound."""

    def __init__(self, *, scale: float | None = None, return_state: bool = False) -> None:
        super().__init__(linear_attention, scale=scale, return_state=return_state)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor | None = None,
        *,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Any:
        return self._call(q=q, k=k, v=v, log_decay=log_decay, state=state, cu_seqlens=cu_seqlens)


class GatedDeltaRuleOp(_Op):
    """`tileops.functional.gated_delta_rule` with its options bound."""

    def __init__(
        self, *, scale: float | None = None, normalize_qk: bool = False, return_state: bool = False
    ) -> None:
        super().__init__(
            gated_delta_rule, scale=scale, normalize_qk=normalize_qk, return_state=return_state
        )

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        *,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Any:
        gates = {"log_decay": log_decay, "beta": beta}
        return self._call(q=q, k=k, v=v, **gates, state=state, cu_seqlens=cu_seqlens)


class CausalConv1dOp(_Op):
    """`tileops.functional.causal_conv1d` with its options bound."""

    def __init__(
        self, *, activation: str | None = None, dilation: int = 1, return_state: bool = False
    ) -> None:
        super().__init__(
            causal_conv1d, activation=activation, dilation=dilation, return_state=return_state
        )

    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Any:
        return self._call(x=x, weight=weight, bias=bias, state=state, cu_seqlens=cu_seqlens)


class BlockSparseAttentionOp(_Op):
    """`tileops.functional.block_sparse_attention` with its options bound."""

    def __init__(self, block_size: int, *, scale: float | None = None) -> None:
        super().__init__(block_sparse_attention, block_size=block_size, scale=scale)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor) -> Any:
        return self._call(q=q, k=k, v=v, block_indices=block_indices)
