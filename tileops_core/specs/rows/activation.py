"""An activation on its own."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tileops_core.checks import FLOATS, check_choice, check_dtype
from tileops_core.spec import Backward, Labels, Output, Spec
from tileops_core.specs.rows.activation_backward import ACTIVATIONS


class Activation(Spec):
    """ReLU, SiLU, GELU or its tanh form, of each element."""

    name = "activation"

    def infer(self, x: Tensor, kind: str) -> tuple[Output, ...]:
        check_dtype("x", x, FLOATS)
        check_choice("kind", kind, ACTIVATIONS)
        return (Output(x.shape, x.dtype),)

    def reference(self, x: Tensor, kind: str) -> tuple[Tensor, ...]:
        return (plain_activation(x, kind),)

    def flops(self, x: Tensor, **_: Any) -> int:
        return 4 * x.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        (dx,) = backward.run("activation_backward", grad=backward.grads[0], **backward.arguments)
        return {"x": dx}

    def sharding(self, x: Tensor, **_: Any) -> Labels:
        return dict.fromkeys(("x", "out"), tuple(range(x.dim())))


def plain_activation(x: Tensor, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x)
