"""Call a traced program on CPU tensors, as strictly as a compiled one would be called."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from tileops.backend import Profile, Program, no_fork
from tileops_portable.authoring import Target
from tileops_portable.authoring.target import PARSING, resolve
from tileops_portable.interpreter.expressions import Expressions
from tileops_portable.interpreter.lanes import ACTIVE, ALL, FAILURES, NEST, Node, Scope
from tileops_portable.interpreter.memory import numpy_dtype, share_with_numpy
from tileops_portable.interpreter.statements import Statements


class Interpreter:
    """Takes the place of a target's compiler."""

    def __init__(self, target: Target) -> None:
        self.load = _interpreted

    def profile(self, program: Program) -> Sequence[Profile]:
        return ()


@cache
def _interpreted(program: Program) -> "InterpretedProgram":
    with no_fork(), PARSING:
        return InterpretedProgram(resolve(program.path)(**dict(program.static)))


class InterpretedProgram:
    def __init__(self, program: Node) -> None:
        self._expressions = Expressions()
        self._parameters = [
            _TensorParameter(program.buffer_map[parameter], self._expressions)
            if parameter in program.buffer_map
            else _ScalarParameter(parameter, self._expressions)
            for parameter in program.params
        ]
        self._body = Statements(self._expressions).compile(program.body)

    def __call__(self, *arguments: Any) -> None:
        scope: Scope = {ACTIVE: ALL, NEST: None, FAILURES: []}
        for parameter, argument in zip(self._parameters, arguments, strict=True):
            parameter.bind(scope, argument)
        # Both sides of a select are computed, and the unused one may well be inf or NaN.
        with np.errstate(all="ignore"):
            self._body(scope)
        if scope[FAILURES]:
            raise RuntimeError(f"a device-side assertion failed: {scope[FAILURES][0]}")


class _ScalarParameter:
    def __init__(self, variable: Node, expressions: Expressions) -> None:
        self._slot = expressions.slot(variable)
        self._type = numpy_dtype(variable.dtype).type

    def bind(self, scope: Scope, value: float) -> None:
        scope[self._slot] = self._type(value)


class _TensorParameter:
    def __init__(self, buffer: Node, expressions: Expressions) -> None:
        self._name = buffer.name
        self._slot = expressions.declare(buffer)
        self._dtype = numpy_dtype(buffer.dtype)
        layout = (*buffer.shape, *buffer.strides)
        # A variable, alone or times a constant, takes its value from the first tensor that has it.
        self._unknowns = []
        for position, size in enumerate(layout):
            scaled = type(size).__name__ == "Mul" and type(size.b).__name__ == "IntImm"
            variable, factor = (size.a, size.b.value) if scaled else (size, 1)
            if type(variable).__name__ == "Var":
                self._unknowns.append((position, expressions.slot(variable), factor))
        self._layout = [expressions.compile(size) for size in layout]

    def bind(self, scope: Scope, tensor: torch.Tensor | None) -> None:
        if tensor is None:
            return
        scope[self._slot] = array = share_with_numpy(tensor)
        given = [*tensor.shape, *tensor.stride()]
        for position, slot, factor in self._unknowns:
            scope.setdefault(slot, given[position] // factor)
        declared = [size(scope) for size in self._layout]
        if given != declared or array.dtype != self._dtype:
            raise TypeError(
                f"{self._name} is declared {self._dtype} with sizes and strides {declared}, "
                f"got {array.dtype} with {given}"
            )
