"""RMS normalisation with a gate, which follows a recurrence, and its backward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops_core.checks import check_choice, check_count, check_flag, check_same_dtype, check_shape
from tileops_core.spec import Backward, Labels, Output, Spec
from tileops_core.specs.rows.rms_norm import check_norm, inverse_rms


class GatedRMSNorm(Spec):
    """`weight * rms(x) * act(gate)`, or with `gate_first`, `weight * rms(x * act(gate))`."""

    name = "gated_rms_norm"
    stacked = ("x", "gate")

    def infer(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        eps: float = 1e-6,
        activation: str = "silu",
        gate_first: bool = False,
        group_size: int | None = None,
    ) -> tuple[Output, ...]:
        check_norm(x, weight, eps, 0.0)
        check_same_dtype("gate", gate, "x", x)
        check_shape("gate", gate, tuple(x.shape), "as x")
        check_choice("activation", activation, ("silu", "sigmoid"))
        check_flag("gate_first", gate_first)
        if group_size is not None:
            check_count("group_size", group_size, 1)
            if x.shape[-1] % group_size:
                raise ValueError(
                    f"group_size must divide x's last dimension, {x.shape[-1]}, got {group_size}"
                )
        return (Output(x.shape, x.dtype),)

    def reference(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        eps: float,
        activation: str,
        gate_first: bool,
        group_size: int | None,
    ) -> tuple[Tensor, ...]:
        values, gates, factors = _in_groups(group_size, x, gate, weight)
        opening = gates * gates.sigmoid() if activation == "silu" else gates.sigmoid()
        inner = values * opening if gate_first else values
        out = inner * inverse_rms(inner, eps) * factors
        return ((out if gate_first else out * opening).flatten(-2).to(x.dtype),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 9 * x.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        (grad,) = backward.grads
        found = backward.run("gated_rms_norm_backward", grad=grad, **backward.arguments)
        return dict(zip(self.tensor_names, found, strict=True))

    def sharding(self, x: Tensor, **_: Any) -> Labels:
        return dict.fromkeys(("x", "gate", "out"), (*range(x.dim() - 1), None))


_FORWARD = GatedRMSNorm()


class GatedRMSNormBackward(Spec):
    """The gradients of `gated_rms_norm`."""

    name = "gated_rms_norm_backward"
    stacked = ("grad", "x", "gate")
    outputs = ("dx", "dgate", "dweight")

    def infer(
        self,
        grad: Tensor,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        eps: float = 1e-6,
        activation: str = "silu",
        gate_first: bool = False,
        group_size: int | None = None,
    ) -> tuple[Output, ...]:
        (out,) = _FORWARD.infer(x, gate, weight, eps, activation, gate_first, group_size)
        check_same_dtype("grad", grad, "x", x)
        check_shape("grad", grad, tuple(x.shape), "as x")
        return out, out, Output(weight.shape, weight.dtype)

    def reference(
        self,
        grad: Tensor,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        eps: float,
        activation: str,
        gate_first: bool,
        group_size: int | None,
    ) -> tuple[Tensor, ...]:
        grads, values, gates, factors = _in_groups(group_size, grad, x, gate, weight)
        opening = gates.sigmoid()
        slope = opening * (1 - opening)
        if activation == "silu":
            opening, slope = gates * opening, opening + gates * slope
        inner, outer = (values * opening, grads) if gate_first else (values, grads * opening)
        scale = inverse_rms(inner, eps)
        normed, scaled = inner * scale, outer * factors
        through = scale * (scaled - normed * (scaled * normed).mean(-1, keepdim=True))
        dx = through * opening if gate_first else through
        dgate = slope * (through * values if gate_first else grads * factors * normed)
        dweight = (outer * normed).flatten(-2).sum_to_size(weight.shape)
        return dx.flatten(-2).to(x.dtype), dgate.flatten(-2).to(x.dtype), dweight.to(weight.dtype)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 22 * x.numel()


def _in_groups(group_size: int | None, *tensors: Tensor) -> list[Tensor]:
    """In at least float32, as the models that have this norm compute it."""
    width, dtype = tensors[0].shape[-1], torch.promote_types(tensors[0].dtype, torch.float32)
    sizes = (1, width) if group_size is None else (width // group_size, group_size)
    return [tensor.to(dtype).unflatten(-1, sizes) for tensor in tensors]
