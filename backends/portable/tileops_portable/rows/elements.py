"""Activations, `add` and `mul`, and their backwards."""

import math
from collections.abc import Sequence
from typing import Any

from tileops.backend import Config, Steps
from tileops_portable.authoring import ElementwiseOperator, RowKernel, Value
from tileops_portable.rows import program

VECTOR = 8


class Activation(ElementwiseOperator):
    name = "elementwise_activation"
    arguments = ("x", "kind")
    fast_math = True

    @staticmethod
    def formula(math: Any, x: Value, kind: str) -> Sequence[Value]:
        return [math.quick_activate(x, kind)]


class ActivationBackward(RowKernel):
    name = "elementwise_activation_backward"
    arguments = ("grad", "x", "kind")

    def steps(self, config: Config, step: Steps) -> None:
        size = math.prod(self.first.shape)
        backward = program(
            "activation_backward:activation_backward",
            dtype=self.dtype,
            x_dtype=self.dtype_of("x"),
            kind=self.options["kind"],
            vector=1 if size % VECTOR else VECTOR,
        )
        inputs = {name: step.read(view, (size,)) for name, view in self.inputs.items()}
        step.launch(backward, **inputs, out=step.write(self.outputs["out"], (size,)))


class GatedActivation(ElementwiseOperator):
    name = "elementwise_gated_activation"
    arguments = ("gate", "up", "activation")
    fast_math = True

    @staticmethod
    def formula(math: Any, gate: Value, up: Value, kind: str) -> Sequence[Value]:
        return [math.activate(gate, kind) * up]


class GatedActivationBackward(ElementwiseOperator):
    name = "elementwise_gated_activation_backward"
    arguments = ("grad", "gate", "up", "activation")
    fast_math = True

    @staticmethod
    def formula(math: Any, grad: Value, gate: Value, up: Value, kind: str) -> Sequence[Value]:
        return [grad * up * math.slope(gate, kind), grad * math.activate(gate, kind)]


class GatedActivationRebuild(GatedActivationBackward):
    name = "elementwise_gated_activation_rebuild"

    @staticmethod
    def formula(math: Any, grad: Value, gate: Value, up: Value, kind: str) -> Sequence[Value]:
        gradients = GatedActivationBackward.formula(math, grad, gate, up, kind)
        return [*gradients, *GatedActivation.formula(math, gate, up, kind)]


class Add(ElementwiseOperator):
    name = "elementwise_add"
    arguments = ("a", "b")

    @staticmethod
    def formula(math: Any, a: Value, b: Value) -> Sequence[Value]:
        return [a + b]


class Mul(ElementwiseOperator):
    name = "elementwise_mul"
    arguments = ("a", "b")

    @staticmethod
    def formula(math: Any, a: Value, b: Value) -> Sequence[Value]:
        return [a * b]


class MulBackward(ElementwiseOperator):
    name = "elementwise_mul_backward"
    arguments = ("grad", "a", "b")

    @staticmethod
    def formula(math: Any, grad: Value, a: Value, b: Value) -> Sequence[Value]:
        return [grad * b, grad * a]
