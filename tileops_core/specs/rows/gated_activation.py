"""The product at the heart of a gated MLP, such as SwiGLU, and its backward."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tileops_core.checks import FLOATS, check_choice, check_dtype, check_same_dtype, check_shape
from tileops_core.spec import Backward, Labels, Output, Run, Spec
from tileops_core.specs.rows.activation_backward import ACTIVATIONS, slope


class GatedActivation(Spec):
    """`activation(gate) * up`."""

    name = "gated_activation"

    def infer(self, gate: Tensor, up: Tensor, activation: str = "silu") -> tuple[Output, ...]:
        return (_check(gate, activation, up=up),)

    def reference(self, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
        return (ACTIVATIONS[activation](gate) * up,)

    def flops(self, gate: Tensor, **_: Any) -> int:
        return 5 * gate.numel()

    def gradients(self, backward: Backward) -> Mapping[str, Tensor]:
        found = backward.run(f"{self.name}_backward", grad=backward.grads[0], **backward.arguments)
        return dict(zip(self.tensor_names, found, strict=True))

    def sharding(self, gate: Tensor, **_: Any) -> Labels:
        return dict.fromkeys(("gate", "up", "out"), tuple(range(gate.dim())))


class GatedActivationBackward(Spec):
    """The gradients of `gated_activation`."""

    name = "gated_activation_backward"
    outputs: tuple[str, ...] = ("dgate", "dup")

    def infer(
        self, grad: Tensor, gate: Tensor, up: Tensor, activation: str = "silu"
    ) -> tuple[Output, ...]:
        return (_check(gate, activation, up=up, grad=grad),) * 2

    def reference(
        self, grad: Tensor, gate: Tensor, up: Tensor, activation: str
    ) -> tuple[Tensor, ...]:
        return grad * up * slope(gate, activation), grad * ACTIVATIONS[activation](gate)

    def flops(self, gate: Tensor, **_: Any) -> int:
        return 10 * gate.numel()


class GatedActivationRebuild(GatedActivationBackward):
    """Those gradients, and the forward's result again, for a caller that did not keep it."""

    name = "gated_activation_rebuild"
    outputs = ("dgate", "dup", "out")

    def infer(
        self, grad: Tensor, gate: Tensor, up: Tensor, activation: str = "silu"
    ) -> tuple[Output, ...]:
        return (_check(gate, activation, up=up, grad=grad),) * 3

    def reference(self, grad: Tensor, **given: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        return *super().reference(grad, **given), *GatedActivation().reference(**given)

    def compose(self, run: Run, **given: Any) -> tuple[Tensor, ...]:
        gradients = run(GatedActivationBackward.name, **given)
        del given["grad"]
        return *gradients, *run(GatedActivation.name, **given)

    def flops(self, gate: Tensor, **_: Any) -> int:
        return 11 * gate.numel()


def _check(gate: Tensor, activation: str, **others: Tensor) -> Output:
    check_dtype("gate", gate, FLOATS)
    for name, tensor in others.items():
        check_same_dtype(name, tensor, "gate", gate)
        check_shape(name, tensor, tuple(gate.shape), "as gate")
    check_choice("activation", activation, ACTIVATIONS)
    return Output(gate.shape, gate.dtype)
