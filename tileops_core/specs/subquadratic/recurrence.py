"""The recurrence of linear attention and of the gated delta rule, one token at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tileops_core.checks import (
    FLOATS,
    check_axes,
    check_dtype,
    check_number,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Output
from tileops_core.specs.attention import rules
from tileops_core.specs.subquadratic.packing import count_sequences

# The backward pass keeps the state before every so many tokens, and recomputes the others.
_SPAN = 64


class Token(NamedTuple):
    """`q`, `k` and `v` are `[B, H, 1, channels]`, and the others `[B, H, 1, 1]`; `decay` may be
    `[B, H, D, 1]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor | None

    def advance(self, state: Tensor) -> Tensor:
        state = (self.decay * state).to(state.dtype)
        value = self.v if self.beta is None else self.beta * (self.v - self.k @ state)
        return state + self.k.mT * value.to(state.dtype)


def check_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    **gates: Tensor | None,
) -> tuple[Output, Output]:
    check_dtype("q", q, FLOATS)
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_same_dtype(name, tensor, "q", q)
        check_axes(name, tensor, rules.DENSE)
        rules.check_head_size(f"{name}'s", tensor.shape[3], most=rules.USUAL_HEAD_DIM)
    (batch, length, key_heads, dim), (heads, v_dim) = q.shape, v.shape[2:]
    check_shape("k", k, tuple(q.shape), "q's")
    if heads != key_heads and (0 in (heads, key_heads) or heads % key_heads):
        raise ValueError(f"v's heads must be a multiple of q's, {key_heads}, got {heads}")
    check_shape("v", v, (batch, length, heads, v_dim), "q's batch and length")
    for name, gate in gates.items():
        if gate is not None:
            check_dtype(name, gate, (q.dtype, torch.float32))
            if name == "log_decay" and "beta" in gates and gate.dim() == 4:
                check_shape(name, gate, (batch, length, heads, dim), "v's heads, and k's channels")
            else:
                check_shape(name, gate, (batch, length, heads), "one for each token and head")
    shape = (count_sequences("q", q, cu_seqlens), heads, dim, v_dim)
    final = Output(shape, torch.promote_types(q.dtype, torch.float32))
    if state is not None:
        check_dtype("state", state, (torch.float32, final.dtype))
        check_shape("state", state, shape, "sequences, v's heads, k's and v's head sizes")
    if scale is not None:
        check_number("scale", scale)
    return Output(v.shape, q.dtype), final


def tokens_of(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor | None, beta: Tensor | None = None
) -> list[Token]:
    decay = q.new_ones(q.shape[:3]) if log_decay is None else log_decay.exp()
    vectors = [x[..., None, :].unbind(1) for x in (q, k, v)]
    betas = [None] * q.shape[1] if beta is None else beta[..., None, None].unbind(1)
    return [Token(*parts) for parts in zip(*vectors, _by_row(decay).unbind(1), betas, strict=True)]


def _by_row(decay: Tensor) -> Tensor:
    """With the two dimensions of a state."""
    return decay[..., None] if decay.dim() == 4 else decay[..., None, None]


def first_state(k: Tensor, v: Tensor, log_decay: Tensor | None, state: Tensor | None) -> Tensor:
    if state is None:
        return k.new_zeros(k.shape[0], k.shape[2], k.shape[3], v.shape[3])
    if log_decay is not None and log_decay.shape[1]:  # A factor of 0 would keep a NaN.
        state = state.masked_fill(_by_row(log_decay)[:, 0].float().exp() == 0, 0)
    return state.to(k.dtype)


def scale_of(q: Tensor, scale: float | None) -> float:
    return float(q.shape[3] ** -0.5 if scale is None else scale)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    state: Tensor | None,
    scale: float | None,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    state, rows = first_state(k, v, log_decay, state), [v[:, :0]]
    for token in tokens_of(q, k, v, log_decay, beta):
        state = token.advance(state)
        rows.append((token.q @ state).transpose(1, 2))
    wide = torch.promote_types(q.dtype, torch.float32)
    return scale_of(q, scale) * torch.cat(rows, 1), state.to(wide)


def backwards(tokens: list[Token], state: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """From the last token to the first: its position, and the states before and after it."""
    kept = {}
    for position, token in enumerate(tokens):
        if position % _SPAN == 0:
            kept[position] = state
        state = token.advance(state)
    for start in reversed(kept):
        states = [kept[start]]
        for token in tokens[start : start + _SPAN]:
            states.append(token.advance(states[-1]))
        for offset in reversed(range(len(states) - 1)):
            yield start + offset, states[offset], states[offset + 1]
