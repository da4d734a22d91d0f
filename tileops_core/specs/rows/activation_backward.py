"""The activations, and the operator that takes a gradient back through one."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tileops_core.checks import FLOATS, check_choice, check_dtype, check_shape
from tileops_core.spec import Output, Spec

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class ActivationBackward(Spec):
    """`grad` times the activation's slope at `x`."""

    name = "activation_backward"

    def infer(self, grad: Tensor, x: Tensor, kind: str) -> tuple[Output, ...]:
        check_dtype("grad", grad, FLOATS)
        check_dtype("x", x, (grad.dtype, torch.float32))
        check_shape("grad", grad, tuple(x.shape), "as x")
        check_choice("kind", kind, ACTIVATIONS)
        return (Output(x.shape, grad.dtype),)

    def reference(self, grad: Tensor, x: Tensor, kind: str) -> tuple[Tensor, ...]:
        return (grad * slope(x, kind).to(grad.dtype),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return x.numel()


def slope(x: Tensor, kind: str) -> Tensor:
    if kind == "relu":
        return (x > 0).to(x.dtype)
    if kind == "gelu":
        density = torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 * (1 + torch.erf(x / math.sqrt(2))) + x * density
    # The other two are x * sigmoid(u(x)).
    gain, cubic = (1.0, 0.0) if kind == "silu" else (math.sqrt(8 / math.pi), 0.044715)
    gate = torch.sigmoid(gain * (x + cubic * x * x * x))
    return gate + x * gate * (1 - gate) * gain * (1 + 3 * cubic * x * x)
