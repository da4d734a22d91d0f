"""Stand-ins for the functions that transformers' recurrent layers call.

Each takes the layer, the model's own function, and then that function's arguments. The model still
keeps its cache and masks its padding.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from tileops.functional import causal_conv1d, gated_delta_rule, linear_attention
from tileops.integrations.transformers._fallback import attempt, leave
from tileops.integrations.transformers._packing import bounds_of, recurrences_take_bounds
from tileops_core.errors import UnsupportedError

Own = Callable[..., Any]
_PACKING = "tileops_packing"
_SILU = ("silu", "swish")


def mark_starts(hidden_states: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """If sequences are packed, add which tokens but a row's first start one, as `[B, S - 1]`, and
    whether the model's own functions would keep them apart."""
    bounds, numbers = kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx")
    bounds = kwargs.get("cu_seq_lens_k") if bounds is None else bounds
    batch, length = hidden_states.shape[:2]
    if bounds is not None:
        edges = hidden_states.new_zeros(batch * length + 1, dtype=torch.bool)
        edges = edges.index_fill(0, bounds.to(edges.device, torch.long), True)
        starts = edges[:-1].view(batch, length)[:, 1:]
    elif numbers is not None:
        starts = (numbers.diff() != 0).expand(batch, -1).to(hidden_states.device)
    else:
        return kwargs
    return {**kwargs, _PACKING: (starts, recurrences_take_bounds(kwargs))}


def _standing_in(ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours` gives None, having said why, if it cannot serve the call."""

    def call(layer: Any, own: Own, *args: Any, **kwargs: Any) -> Any:
        starts, own_keeps_apart = kwargs.pop(_PACKING, (None, True))
        found = ours(layer, starts, *args, **kwargs)
        if found is None and not own_keeps_apart:
            _refuse("this call runs on the model's own recurrent layers, which")
        return own(*args, **kwargs) if found is None else found

    return call


def _refuse(cause: str) -> None:
    raise UnsupportedError(
        f"{cause} would carry one packed sequence into the next; "
        "put each sequence in a row of its own"
    )


def refuse_packing(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A hook for a model that would not tell its layers."""
    if any(kwargs.get(name) is not None for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")):
        _refuse("Mamba-2, in this release of transformers,")


def _forgetting(log_decay: Tensor, starts: Tensor | None) -> Tensor:
    """A packed sequence starts by forgetting the state."""
    if starts is None:
        return log_decay
    if starts.shape[1] + 1 != log_decay.shape[1]:
        _refuse("a cache that keeps each token's recurrent state")
    firsts = F.pad(starts, (1, 0))[..., None]
    return log_decay.masked_fill(firsts if log_decay.dim() == 3 else firsts[..., None], -torch.inf)


def _convolved(
    layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **rest: Any
) -> Tensor | None:
    fused = "silu" if activation in _SILU else None
    out = attempt(layer.conv1d, causal_conv1d, x, weight, bias, activation=fused, **rest)
    if out is None:
        return None
    return (out if fused or activation is None else ACT2FN[activation](out)).to(x.dtype)


@_standing_in
def convolve(
    layer: Any,
    starts: Tensor | None,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor | None:
    """`hidden_states` is `[B, C, S]`, and may start with the cache's tokens."""
    x, bounds = hidden_states.mT, None
    if starts is not None:
        bounds = bounds_of(F.pad(starts, (x.shape[1] - 1 - starts.shape[1], 0)), may_count=False)
    rows = x if bounds is None else x.flatten(0, 1)[None]
    out = _convolved(layer, rows, weight, bias, activation, dilation=dilation, cu_seqlens=bounds)
    return None if out is None else out.view(x.shape).mT


@_standing_in
def convolve_step(
    layer: Any,
    starts: Tensor | None,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | None:
    kept, inputs = conv_state.shape[2], torch.cat([conv_state.mT, hidden_states.mT], 1)
    state = inputs[:, kept + 1 - weight.shape[1] : kept]
    out = _convolved(layer, inputs[:, kept:], weight, bias, activation, state=state)
    if out is None:
        return None
    conv_state.copy_(inputs[:, -kept:].mT)
    return out.mT.to(hidden_states.dtype)


@_standing_in
def delta_rule(
    layer: Any,
    starts: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None] | None:
    inputs = query, key, value, _forgetting(g, starts), beta
    state = initial_state
    if state is not None:  # The cache overwrites its own, which a backward pass would need.
        state = state.to(torch.float32, copy=torch.is_grad_enabled())
    options = {"state": state, "normalize_qk": use_qk_l2norm_in_kernel, "return_state": True}
    found = attempt(layer, gated_delta_rule, *inputs, **options)
    if found is None:
        return None
    return found[0].to(query.dtype), found[1] if output_final_state else None


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return F.softplus(dt) if softplus else dt


def _state_space(
    layer: Any, x: Tensor, dt: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, *rest: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """Mamba-2's state is the transpose of linear attention's."""
    skip, state = rest
    inputs = c, b, (x * dt[..., None]).to(x.dtype), log_decay
    state = None if state is None else state.mT.float().contiguous()
    found = attempt(layer, linear_attention, *inputs, scale=1.0, state=state, return_state=True)
    if found is None:
        return None
    out = found[0] if skip is None else found[0].addcmul(x, skip[:, None])
    return out.to(x.dtype), found[1].mT


@_standing_in
def scan(
    layer: Any,
    starts: Tensor | None,
    hidden_states: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    D: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Any:
    if z is not None:
        return leave(layer, "its scan has a gate")
    dt = _step_sizes(dt, dt_bias, dt_softplus).clamp(dt_limit[0], dt_limit[1])
    log_decay = _forgetting(dt * a.float(), starts)
    found = _state_space(layer, hidden_states, dt, log_decay, b, c, D, initial_states)
    if found is None:
        return None
    return (found[0], found[1].contiguous()) if return_final_states else found[0]


@_standing_in
def scan_step(
    layer: Any,
    starts: Tensor | None,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    """The model expands each head's `dt`, `a`, `skip` and `dt_bias` over the head's channels."""
    if z is not None:
        return leave(layer, "its scan has a gate")
    dt = _step_sizes(dt[:, None, :, 0], dt_bias[:, 0], dt_softplus)
    inputs = hidden_states[:, None], dt, dt * a[:, 0, 0].float(), b[:, None], c[:, None]
    found = _state_space(layer, *inputs, skip[:, 0], state)
    if found is None:
        return None
    state.copy_(found[1])
    return found[0][:, 0]


def whole_layer(layer: Any, own: Own, *args: Any, **kwargs: Any) -> Tensor | None:
    """In training, mamba-ssm's kernel for the whole layer; None lets the layer run its parts.

    That kernel normalises by groups, and so differs from a norm that does not, as some do in 5.17.
    """
    _, own_keeps_apart = kwargs.pop(_PACKING, (None, True))
    differs = kwargs.get("ngroups", 1) > 1 and not hasattr(layer.norm, "group_size")
    out = own(*args, **kwargs) if differs and own_keeps_apart else None
    if out is not None:
        leave(layer, "it trains on mamba-ssm's kernel, which has another norm")
    return out
