"""The portable kernels, bound to the interpreter."""

from functools import cache
from typing import Any

from tileops.backend import Launcher, no_fork
from tileops_portable.interpreter.program import InterpretedProgram
from tileops_portable.kernels import PARSING, BoundKernels
from tileops_portable.target import ProgramFactory, Target


class InterpreterTarget(Target):
    def has_rules(self) -> bool:
        return True

    def load(self, factory: ProgramFactory, **static: Any) -> Launcher:
        return _trace(factory, tuple(sorted(static.items())))


@cache
@no_fork()
def _trace(factory: ProgramFactory, static: tuple[tuple[str, Any], ...]) -> Launcher:
    with PARSING:
        return InterpretedProgram(factory(**dict(static)))


# A small GPU, so that test-sized calls reach the configurations that large calls get on a real one.
TARGET = InterpreterTarget(processors=8, shared_bytes=99 << 10)

interpreted = BoundKernels(lambda device: TARGET)
