"""The short causal convolution that comes before a recurrence, and its backward."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.bounds import Bound
from tileops_core.checks import (
    FLOATS,
    check_axes,
    check_choice,
    check_count,
    check_dtype,
    check_same_dtype,
    check_shape,
)
from tileops_core.spec import Backward, Labels, Output, Spec
from tileops_core.specs.attention.rules import check_like
from tileops_core.specs.rows.rms_norm import gradient_of
from tileops_core.specs.subquadratic.packing import count_sequences, edge_bounds

MAX_WIDTH = 8


class _Convolution(Spec):
    checked = ("cu_seqlens",)

    def bounds(self, **given: Any) -> Iterable[Bound]:
        return edge_bounds(given["cu_seqlens"], given["x"].shape[1])


class CausalConv1d(_Convolution):
    """`out[t] = act(bias + Σ_w weight[:, w] x[t - (W-1-w) dilation])`, in each channel."""

    name = "causal_conv1d"
    outputs = ("out", "final_state")
    autocast = ("x", "weight", "bias", "state")
    may_be_plain = ("cu_seqlens",)

    def infer(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
    ) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_axes("x", x, ("batch", "sequence", "channels"))
        check_dtype("weight", weight, (x.dtype, torch.float32))
        check_axes("weight", weight, ("channels", "width"))
        channels, width = x.shape[2], weight.shape[1]
        check_shape("weight", weight, (channels, width), "a row for each of x's channels")
        if width < 1 or width > MAX_WIDTH:
            raise ValueError(f"weight's width must be within 1..{MAX_WIDTH}, got {width}")
        if bias is not None:
            check_same_dtype("bias", bias, "weight", weight)
            check_shape("bias", bias, (channels,), "one for each channel")
        if activation is not None:
            check_choice("activation", activation, ("silu",))
        check_count("dilation", dilation, 1)
        kept = (count_sequences("x", x, cu_seqlens), (width - 1) * dilation, channels)
        if state is not None:
            check_same_dtype("state", state, "x", x)
            check_shape("state", state, kept, "sequences, (width - 1) * dilation, channels")
        return Output(x.shape, x.dtype), Output(kept, x.dtype)

    def reference(self, activation: str | None, **given: Any) -> tuple[Tensor, ...]:
        inputs, taps, last = _laid_out(**given)
        total = _sums(inputs, taps, **given)
        out = total * _sigmoid(total) if activation else total
        return out.to(inputs.dtype).view(given["x"].shape), inputs[last]

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        grad, grad_state = backward.grads
        found = backward.run(
            "causal_conv1d_backward", grad=grad, grad_state=grad_state, **backward.arguments
        )
        return dict(zip(self.tensor_names, found, strict=False))

    def flops(self, x: Tensor, weight: Tensor, **_: Any) -> int:
        return 2 * x.numel() * weight.shape[1]

    def sharding(self, cu_seqlens: Tensor | None, **_: Any) -> Labels:
        axes = ("batch" if cu_seqlens is None else None, None, "channel")
        labels: Labels = dict.fromkeys(("x", "state", *self.outputs), axes)
        return {**labels, "weight": ("channel", None), "bias": ("channel",)}


_FORWARD = CausalConv1d()


class CausalConv1dBackward(_Convolution):
    """The gradients of `causal_conv1d`. With no bias, `dbias` is empty."""

    name = "causal_conv1d_backward"
    outputs = ("dx", "dweight", "dbias", "dstate")

    def infer(
        self,
        grad: Tensor,
        grad_state: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
    ) -> tuple[Output, ...]:
        out, final = _FORWARD.infer(x, weight, bias, state, cu_seqlens, activation, dilation)
        check_like(out, "as the forward's output", grad=grad)
        check_like(final, "as the forward's final state", grad_state=grad_state)
        return out, gradient_of(weight, x), gradient_of(bias, x), final

    def reference(
        self, grad: Tensor, grad_state: Tensor, activation: str | None, **given: Any
    ) -> tuple[Tensor, ...]:
        x, weight, bias = given["x"], given["weight"], given["bias"]
        inputs, taps, last = _laid_out(**given)
        total, pull = _sums(inputs, taps, **given), grad.flatten(0, 1)
        if activation:
            opening = _sigmoid(total)
            pull = pull * opening * (1 + total * (1 - opening))
        found = torch.zeros_like(inputs).index_add(0, last.flatten(), grad_state.flatten(0, 1))
        for places, factor in zip(taps, weight.mT, strict=True):
            found = found.index_add(0, places, (pull * factor).to(x.dtype))
        dstate, dx = found.split([last.numel(), len(pull)])
        dweight = torch.stack([(pull * inputs[places]).sum(0) for places in taps], 1)
        dbias = x.new_empty(0) if bias is None else pull.sum(0).to(bias.dtype)
        return dx.view(x.shape), dweight.to(weight.dtype), dbias, dstate.view(grad_state.shape)

    def flops(self, **arguments: Any) -> int:
        return int(_FORWARD.backward_cost * _FORWARD.flops(**arguments))


def _sigmoid(x: Tensor) -> Tensor:
    """On a CPU, PyTorch's rounds a tensor's last entries otherwise, which depends on the batch."""
    small = torch.where(x < 0, x, -x).exp()
    return torch.where(x < 0, small, 1) / (1 + small)


def _laid_out(
    x: Tensor,
    weight: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    dilation: int,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of the states and then of `x`; those that each tap reads for each token; and those
    of the final states."""
    (batch, length, channels), width = x.shape, weight.shape[1]
    reach = (width - 1) * dilation

    def arange(count: int) -> Tensor:
        return torch.arange(count, device=x.device)

    edges = arange(batch + 1) * length if cu_seqlens is None else cu_seqlens.long()
    count = len(edges) - 1

    def row(sequence: Tensor, token: Tensor) -> Tensor:
        position = token - edges[sequence]
        found = torch.where(position < 0, (sequence + 1) * reach + position, count * reach + token)
        return found.clamp(0, count * reach + batch * length - 1)  # Bad bounds must not fault.

    tokens = arange(batch * length)
    owners = torch.searchsorted(edges[1:-1].contiguous(), tokens, right=True)
    taps = row(owners, tokens - reach + dilation * arange(width)[:, None])
    last = row(arange(count)[:, None], edges[1:, None] - reach + arange(reach))
    before = x.new_zeros(count * reach, channels) if state is None else state.flatten(0, 1)
    return torch.cat([before, x.flatten(0, 1)]), taps, last


def _sums(inputs: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
    terms = (inputs[places] * factor for places, factor in zip(taps, weight.mT, strict=True))
    return sum(terms, weight.new_zeros(()) if bias is None else bias)
